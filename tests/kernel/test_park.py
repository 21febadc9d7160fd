"""`%gpu_park`: the card is lent, and all is back before any of the user's code runs."""

import pytest

from support import fit_models
from support.gpu import CONTEXT_MIB, MIB
from support.probing import status
from support.waiting import wait_for

pytestmark = pytest.mark.slow

NOTEBOOK = """
model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048)).cuda()
model[1].weight = model[0].weight
optimizer = torch.optim.Adam(model.parameters())
table = torch.arange(1e6).cuda()
row, hidden = table[10:13], (lambda it: lambda: it)(torch.ones(8 << 20).cuda())
def step():
    model(table[:8192].view(4, -1) + 1).sum().backward(); optimizer.step(); torch.cuda.synchronize()
step()
pending = model(torch.ones(2048, 2048).cuda()).relu().sum()
"""
INTACT = "[row.tolist(), row.data_ptr() - table.data_ptr(), hidden()[-1].item(), model[1].weight is model[0].weight]"
AS_BEFORE = [[10, 11, 12], 40, 1, True]


def started_kernel(machine, environment="torch", env=None):
    kernel = machine.kernel(environment, env=env)
    kernel.ok(f"{fit_models.PLAIN_PRELUDE}\n%xmode Minimal\n{NOTEBOOK}\nimport gc; gc.freeze()")
    return kernel


@pytest.fixture(scope="module", params=["torch", "colab"])
def started(shared_machine, request):
    shared_machine.gpu.set_cards(1, mib=1024, reserved_mib=0)
    kernel = started_kernel(shared_machine, request.param)
    yield kernel
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    started.ok(f"%gpu_park --off\n{NOTEBOOK}")
    return started


@pytest.fixture
def held_mib(shared_machine, kernel):
    pid = kernel.pid
    return lambda: shared_machine.gpu.holders()[pid] - CONTEXT_MIB


def test_the_card_is_left_with_the_context_and_training_goes_on(shared_machine, kernel, held_mib):
    assert "parked 1" in kernel.ok("%gpu_park\nlate = row + 1").stdout
    assert held_mib() == 0
    (own,) = kernel.ok("%gpu_status --json").json()["kernels"]
    assert own["parked_bytes"] == status(shared_machine)["kernels"][0]["parked_bytes"] > 100 * MIB
    assert ("parked already" in kernel.ok("%gpu_park").stdout, held_mib()) == (True, 0)
    assert kernel.eval(INTACT) == AS_BEFORE
    kernel.ok("pending.backward(); step()")
    assert kernel.ok("%gpu_status --json").json()["kernels"][0]["parked_bytes"] == 0


@pytest.mark.parametrize("door", ["complete", "inspect", "comm", "expression", "magic's argument"])
def test_whatever_can_run_the_users_code_wakes_it_first(kernel, held_mib, door):
    kernel.ok("""
seen = []
class Probe:
    def look(self, *_): seen.append(row.tolist()); return []
    __dir__ = look
    def __str__(self): self.look(); return ""
probe = Probe()
get_ipython().kernel.comm_manager.register_target("probe", probe.look)
%gpu_park""")
    assert held_mib() == 0
    client = kernel.client
    {
        "complete": lambda: client.complete("probe."),
        "inspect": lambda: client.inspect("probe"),
        "comm": lambda: client.shell_channel.send(
            client.session.msg("comm_open", {"comm_id": "1", "target_name": "probe", "data": {}})
        ),
        "expression": lambda: kernel.run("", silent=True, user_expressions={"seen": "probe.look()"}),
        "magic's argument": lambda: kernel.run("%gpu_status {probe}"),
    }[door]()
    wait_for(held_mib)
    assert kernel.eval("seen[0]") == AS_BEFORE[0]


def test_it_parks_when_idle_again_and_again_but_never_during_a_cell(kernel, held_mib):
    kernel.ok("%gpu_park --after 0.1s")
    for _ in range(2):
        wait_for(lambda: held_mib() == 0)
        kernel.ok("await __import__('asyncio').sleep(0.6); step()")
    kernel.ok("%gpu_park --off")
    assert kernel.eval(INTACT) == AS_BEFORE


def test_a_cell_that_fails_is_not_parked_and_nor_is_the_next(kernel, held_mib):
    assert kernel.run("%gpu_park\n1 / 0").status == "error"
    kernel.ok("pass")
    assert held_mib() > 100


def test_on_a_full_card_nothing_runs_and_nothing_is_lost(shared_machine, kernel, held_mib):
    kernel.ok("ran = False\n%gpu_park")
    neighbour = shared_machine.neighbour(750)
    for _ in range(2):
        refused = kernel.run("ran = True")
        assert (refused.status, "%gpu_park --wait 30m" in refused.text, held_mib()) == ("error", True, 0)
    assert "still parked" in kernel.run("%gpu_park --wait 0.1s").stderr
    waiting = kernel.send("%gpu_park --wait 10m")
    neighbour.kill()
    assert kernel.collect(waiting).status == "ok"
    assert kernel.eval(f"[ran, {INTACT}]") == [False, AS_BEFORE]


@pytest.mark.parametrize(
    ("hazard", "reason", "ending"),
    [
        (
            "done = threading.Event(); worker = threading.Thread(target=done.wait); worker.start()",
            "thread",
            "done.set(); worker.join()",
        ),
        ("async def idle(): await asyncio.sleep(1e9)\ntask = asyncio.ensure_future(idle())", "task", "task.cancel()"),
        ("capsule = torch.utils.dlpack.to_dlpack(table)", "DLPack", "del capsule"),
        ("lent = torch.from_dlpack(table)", "belongs to another", "del lent"),
        ("graph = torch.cuda.CUDAGraph()", "CUDA graph", "del graph"),
        ("os.environ['MEM_LIMIT'] = '1000000'", "of RAM", "del os.environ['MEM_LIMIT']"),
    ],
)
def test_it_refuses_where_it_is_not_safe(kernel, held_mib, hazard, reason, ending):
    kernel.ok(f"import asyncio, os, threading\n{hazard}")
    refused = kernel.run("%gpu_park")
    kernel.ok(ending)
    assert (refused.status, reason in refused.stderr, held_mib() > 100) == ("error", True, True)


def test_a_default_parks_it_a_finding_offers_that_and_a_full_card_still_lets_it_keep(machine):
    machine.gpu.set_cards(1, mib=1024, reserved_mib=0)
    idle = started_kernel(machine, "colab", {"JPY_SESSION_NAME": "work/idle.ipynb", "NBGPU_DEFAULT_PARK_AFTER": "1h"})
    busy, cell = machine.kernel("colab"), "import torch; big = torch.empty(750 << 20, dtype=torch.uint8, device='cuda')"
    words, park, shut_down, *_ = busy.run(cell).finding["actions"]
    assert words["label"].startswith("idle.ipynb is idle and holds")
    assert [it["label"] for it in (park, shut_down)] == ["Park it", "Shut it down"]
    assert park["kernel_id"] == idle.ok("%gpu_status --json").json()["kernels"][0]["id"]
    idle.ok("del pending\n%env NBGPU_DEFAULT_PARK_AFTER=0.1s\n%reload_ext nbgpu")
    wait_for(lambda: machine.gpu.holders()[idle.pid] == CONTEXT_MIB)
    busy.ok(cell)
    idle.ok("%gpu_keep table row model")
    assert idle.run("row").status == "error"
    idle.restart()
    idle.ok("%load_ext nbgpu\n%gpu_restore")
    assert idle.eval("[row.tolist(), model[0].weight.abs().sum().item() > 0]") == [AS_BEFORE[0], True]


def test_the_simulator_faults_on_a_missed_wake(machine):
    kernel = machine.kernel("torch")
    kernel.ok("import torch; x = torch.ones(64).cuda(); x.untyped_storage().resize_(0);")
    assert kernel.run("x.cpu()").status == "error"
    assert kernel.run("torch.neg(x); torch.cuda.synchronize()").finding["kind"] == "gpu_context_lost"


@pytest.mark.parametrize(
    ("environment", "cell", "sentence"),
    [
        ("tf2", "import tensorflow as tf; tf.ones(1)", "%gpu_restart --keep"),
        ("torch-oldest", "import torch; x = torch.ones(1).cuda()", "too old"),
        (None, "", "nothing to park"),
    ],
)
def test_other_kernels_get_a_sentence(machine, environment, cell, sentence):
    kernel = machine.kernel(environment)
    kernel.ok(cell)
    assert sentence in kernel.run("%gpu_park").stderr
