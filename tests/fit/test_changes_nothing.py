"""A dry run leaves the variables, the files and the card as they were."""

import pytest

from nbgpu.probes import processes
from support import fit_models, fitting
from support.fitting import pytorch_kernel
from support.gpu import MIB
from support.waiting import wait_for

pytestmark = pytest.mark.slow

NOTEBOOK = """
import copy, functools, os, pathlib, pickle, random, shutil, numpy
torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
own, noise = torch.Generator().manual_seed(1), numpy.random.default_rng(1)
class Net(nn.Module):
    calls = 0
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.last.weight = self.first.weight
    def forward(self, x):
        Net.calls += 1
        return self.last(F.dropout(self.norm(self.first(x + offset(str(x.device))))))
@functools.lru_cache(None)
def offset(device): return torch.ones(8, device=device)
model = Net()
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
data, table, losses, epoch = torch.randn(64, 8), numpy.arange(8.0), [], 0
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), 8, shuffle=True, generator=own)
def stepper(net, opt):
    def step(x):
        opt.zero_grad(); loss = net(x).square().mean(); loss.backward(); opt.step()
        return loss.item()
    return step
step = stepper(model, optimizer)
step(data[:8]);
"""
WORK = """
model.to(device).train()
data.mul_(1.01); table += noise.random()
for (x,) in loader:
    losses.append(step(x.to(device) * random.random() * numpy.random.rand() * table[1]))
    scheduler.step()
epoch += 1
best = copy.deepcopy(model).eval()
"""
NUMBERS = "[losses, epoch, Net.calls, scheduler.last_epoch, [it.tolist() for it in model.state_dict().values()]]"


@pytest.fixture(scope="module", params=["torch", "colab"])
def started(shared_machine, request):
    """It sees no card, so its numbers are real."""
    return pytorch_kernel(shared_machine, request.param, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def kernel(started):
    started.ok(f"%reset -f\n{fit_models.PLAIN_PRELUDE}\n{NOTEBOOK}\ndevice = 'cpu'")
    return started


def fit(kernel, cell, flags="--on 8GB"):
    return fitting.fit(kernel, cell, flags)


@pytest.mark.parametrize(
    "tried",
    [
        f"device = 'cuda'\n{WORK}",
        WORK,
        f"device = 'cuda'\n{WORK}\ndel model, data; torch.manual_seed(5); torch.set_grad_enabled(False)",
        "torch.set_default_device('cuda'); torch.set_default_dtype(torch.half); model.requires_grad_(False)\n1 / 0",
    ],
    ids=["on the card", "in RAM", "deleting", "failing"],
)
def test_training_goes_on_with_the_same_numbers(kernel, tried):
    kernel.ok(WORK)
    expected = kernel.eval(NUMBERS)
    kernel.ok(f"del best\n{NOTEBOOK}")
    identities = (
        "[{name: id(it) for name, it in globals().items() if name[0] != '_'}, model.first.weight.grad.tolist()]"
    )
    before = kernel.eval(identities)
    assert fit(kernel, tried)["fits"] is (None if "1 / 0" in tried else True)
    assert kernel.eval(identities) == before
    kernel.ok(WORK)
    assert kernel.eval(NUMBERS) == expected


@pytest.mark.parametrize(
    "saving",
    [
        "torch.save(model.state_dict(), 'runs/model.pt')",
        "save(model.state_dict(), pathlib.Path('runs/new.pt'))",
        "with open('runs/model.pt', 'wb') as file: pickle.dump(model.state_dict(), file)",
        "with open('runs/new.pkl', 'wb') as file: pickle.dump(model.state_dict(), file)",
        "pathlib.Path('runs/model.pt').write_bytes(b'')",
        "numpy.savez(open('runs/model.pt', 'r+b'), w=model.first.weight.detach().cpu().numpy())",
        "numpy.save('runs/new.npy', model.first.weight.detach().cpu().numpy())",
        "open('runs/new.tmp', 'w').write(str(losses)); os.replace('runs/new.tmp', 'runs/model.pt')",
        "os.rename('runs/model.pt', 'runs/old.pt'); os.remove('runs/model.pt')",
        "shutil.rmtree('runs'); os.makedirs('runs/next')",
        "model.load_state_dict(torch.load('runs/model.pt', map_location='cuda'))",
        "os.system('rm -r runs')",
        "!rm -r runs",
    ],
)
def test_no_file_is_changed_or_left(shared_machine, kernel, saving):
    kernel.ok("os.makedirs('runs', exist_ok=True); from torch import save; save(model.state_dict(), 'runs/model.pt')")
    folder = shared_machine.work / "runs"
    content = (folder / "model.pt").read_bytes()
    estimate = fit(kernel, f"device = 'cuda'\n{WORK}\n{saving}")
    assert (estimate["fits"], estimate["is_rough"]) == (True, False), estimate
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"model.pt": content}


@pytest.mark.parametrize(
    ("before", "tried", "state"),
    [
        ("", "array = data.numpy(); array /= 255", "data.sum().item()"),
        (
            "import pandas; frame = pandas.DataFrame({'a': [1.0]})",
            "frame['a'] /= 255; frame.loc[9] = 1",
            "frame.to_dict()",
        ),
        ("rows = [{'x': 1} for _ in range(25_000)]", "for row in rows: row['x'] /= 255", "rows[-1]"),
        (
            "script = torch.jit.script(nn.BatchNorm1d(2))",
            "script.cuda().eval()",
            "[script.running_mean, script.training]",
        ),
        ("lazy = nn.LazyLinear(4)", "lazy.cuda()(data.cuda())", "lazy.weight"),
        ("import helpers", "helpers.mask('cuda')", "helpers.masks"),
        ("sys.modules.pop('helpers', 0)", "import helpers; helpers.mask('cuda')", "'helpers' in sys.modules"),
        ("log = open('log.csv', 'w')", "print(losses, file=log, flush=True)", "open('log.csv').read()"),
        ("", "torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
        ("", "torch.set_default_tensor_type(torch.cuda.HalfTensor)", "torch.ones(1)"),
        ("", "nn.modules.module.register_module_forward_hook(lambda *_: 1 / 0)", "nn.Identity()(1)"),
        (
            "class Slots: __slots__ = ['step']\nslots = Slots(); slots.step = 0",
            "slots.step += 1; Slots.new = 1",
            "[slots.step, dir(Slots)]",
        ),
        ("", "nn.utils.parametrizations.weight_norm(model.first)", "[type(model.first), model]"),
    ],
)
def test_other_things_are_put_back(shared_machine, kernel, before, tried, state):
    helpers = "import torch\nmasks = []\ndef mask(device): masks.append(torch.ones(8, device=device))"
    (shared_machine.work / "helpers.py").write_text(helpers)
    kernel.ok(f"import sys; sys.path_importer_cache.clear()\n{before}")
    expected = kernel.eval(f"repr({state})")
    estimate = fit(kernel, f"device = 'cuda'\n{WORK}\n{tried}")
    assert estimate["fits"] or "script" in tried, estimate["problem"]
    assert kernel.eval(f"repr({state})") == expected


def test_a_file_that_is_fetched_before_anything_is_made_up_stays(shared_machine, kernel):
    fit(kernel, f"if not os.path.exists('data.txt'): pathlib.Path('data.txt').write_text('real')\n{WORK}")
    assert (shared_machine.work / "data.txt").read_text() == "real"


@pytest.mark.parametrize(
    "waiting",
    [
        "while True: model(data.cuda()[: random.randint(2, 64)]).sum().backward(); spin()",
        "try: spin()\nexcept BaseException: pass",
    ],
)
def test_an_interrupt_ends_it_cleanly(shared_machine, kernel, waiting):
    kernel.ok("def spin():\n    os.mkfifo('started')\n    while True: random.random()")
    before = kernel.eval(NUMBERS)
    sent = kernel.send(f"%%gpu_fit\ndevice = 'cuda'\n{WORK}\n{waiting}")
    wait_for((shared_machine.work / "started").exists)
    kernel.manager.interrupt_kernel()
    result = kernel.collect(sent)
    (shared_machine.work / "started").unlink()
    assert (result.status, "interrupted" in result.stderr) == ("error", True)
    assert kernel.eval(NUMBERS) == before
    assert "real" in kernel.ok(f"{WORK}\nprint('real')").stdout


def test_a_model_larger_than_ram_costs_none(kernel):
    ram = processes.ram_bytes(kernel.pid)
    estimate = fit(kernel, "huge = nn.Sequential(*(nn.Linear(65536, 65536) for _ in range(64))).half().cuda()")
    assert (estimate["fits"], estimate["peak_bytes"] >> 30) == (False, 512)
    assert processes.ram_bytes(kernel.pid) - ram < 100 * MIB


def test_another_card_is_answered_for_with_no_driver_at_all(machine_without_gpu):
    kernel = pytorch_kernel(machine_without_gpu, env={"LD_PRELOAD": ""})
    cell = fit_models.with_batch_variable(fit_models.WORK["MLP, autocast"]).replace("batch_size,", "batch_size * 8,")
    kernel.ok("batch_size = 1024")
    here, small, large = (fit(kernel, cell, flags) for flags in ("", "--on 512MB", "--on 24 gb --vary batch_size"))
    assert [it["fits"] for it in (here, small, large)] == [None, False, True]
    assert ("--on 24GB" in here["problem"], here["peak_bytes"]) == (True, large["peak_bytes"])
    assert 22 << 30 < large["room_bytes"] < 24 << 30
    assert large["largest"]["batch_size"] > 30 * 1024
    assert kernel.eval("torch.cuda.is_available()") is False


@pytest.mark.parametrize("environment", ["torch", "colab"])
def test_no_context_is_opened_and_what_is_on_the_card_is_untouched(machine, environment):
    kernel = pytorch_kernel(machine, environment)
    (machine.work / "own.py").write_text("import torch\nMEAN = torch.tensor([0.5]).cuda()")
    loader = "import own\nfor x in torch.utils.data.DataLoader(torch.ones(4), pin_memory=True): x.pin_memory().cuda()"
    assert fit(kernel, f"{fit_models.WORK['MLP, autocast']}\n{loader}", "")["fits"] is True
    assert (machine.gpu.holders(), kernel.eval("torch.cuda.is_initialized()")) == ({}, False)
    kernel.ok(f"{NOTEBOOK}\ndevice = 'cuda'\nmodel.cuda(); optimizer.state.clear()\n{WORK}")
    # Printing a tensor would itself change the allocator's counters.
    moments = "[[(it.device, it.tolist()) for it in each.values()] for each in optimizer.state.values()]"
    state = f"repr([{NUMBERS}, torch.cuda.memory_stats(), torch.cuda.get_rng_state().tolist(), {moments}])"
    before = kernel.eval(state), machine.gpu.holders()
    assert fit(kernel, f"torch.manual_seed(3)\n{WORK}\nmodel.cpu(); torch.cuda.empty_cache()", "")["fits"] is True
    assert (kernel.eval(state), machine.gpu.holders()) == before


def test_an_old_release_gets_a_sentence(machine):
    kernel = machine.kernel("torch-oldest")
    estimate = fit(kernel, "import torch\ntorch.ones(1).cuda()")
    assert (estimate["fits"], estimate["problem"]) == (None, "A dry run needs torch 2.8 or later.")
