"""What `%%gpu_fit` answers for PyTorch, in the oldest and the newest release that it claims."""

import re

import pytest

from support import fit_models
from support.fitting import fit, held_mib, pytorch_kernel
from support.gpu import MIB

pytestmark = pytest.mark.slow

MODEL = """
model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(8))).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
STEP = """
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
"""
LOOP = f"for step in range(STEPS):\n    x = torch.randn(batch_size, 1024, device='cuda'){STEP}"
TRAINING = MODEL + LOOP.replace("STEPS", "10**9")
BRIEF_TRAINING = MODEL + LOOP.replace("STEPS", "4")
CARD_MIB = 2048


@pytest.fixture(scope="module", params=["torch", "colab"])
def started(shared_machine, request):
    shared_machine.gpu.set_cards(1, mib=CARD_MIB, reserved_mib=0)
    kernel = pytorch_kernel(shared_machine, request.param)
    kernel.ok("torch.ones(1, device='cuda');")
    yield kernel
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    started.ok(f"%reset -f\n%gpu_free\n{fit_models.PLAIN_PRELUDE}\n{fit_models.AFRESH}\nbatch_size = 4096")
    return started


def real_peak(kernel, cell):
    kernel.ok(cell)
    return kernel.eval("torch.cuda.max_memory_reserved()")


def test_an_endless_loop_gets_the_peak_and_its_parts(kernel):
    estimate = fit(kernel, TRAINING + "    print(f'{step}: {loss.item():.3f}', loss)")
    assert (estimate["version"], estimate["fits"], estimate["problem"], estimate["largest"]) == (1, True, None, None)
    assert estimate["room_bytes"] == kernel.eval("torch.cuda.mem_get_info()[0]")
    assert estimate["peak_bytes"] == pytest.approx(real_peak(kernel, BRIEF_TRAINING), rel=0.02)
    assert sum(row["bytes"] for row in estimate["held"]) == estimate["peak_bytes"]
    named = {(row["category"], *row["names"]): row["bytes"] // MIB for row in estimate["held"]}
    assert (named["weights", "model"], named["optimizer", "optimizer"], named["data", "x"]) == (32, 64, 16)
    assert held_mib(estimate, "activations") > 128


@pytest.mark.parametrize("name", ["MLP with dropout", "TransformerEncoder", "Convolutions"])
def test_the_peak_is_that_of_the_run(kernel, name):
    estimated, real = fit_models.estimated_and_real(kernel, fit_models.WORK[name])
    assert estimated == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize(("dtype", "mask"), [("half", None), ("float", None), ("half", "bool"), ("double", None)])
def test_attention_takes_the_kernel_that_a_card_would(kernel, dtype, mask):
    mask = mask and "torch.ones(1024, 1024, dtype=torch.bool, device='cuda')"
    cell = (
        f"x = torch.randn(4, 8, 1024, 64, device='cuda', dtype=torch.{dtype}, requires_grad=True)\n"
        f"F.scaled_dot_product_attention(x, x, x, {mask}).sum().backward()"
    )
    estimated, real = fit_models.estimated_and_real(kernel, cell)
    assert estimated == pytest.approx(real, rel=0.03, abs=22 * MIB)


def test_a_model_on_the_card_counts_once_and_its_second_copy_counts_too(kernel):
    kernel.ok(BRIEF_TRAINING + "torch.cuda.reset_peak_memory_stats()")
    for cell in (LOOP.replace("STEPS", "3").replace("batch_size", "12000"), BRIEF_TRAINING):
        estimate = fit(kernel, cell)
        assert estimate["peak_bytes"] == pytest.approx(real_peak(kernel, cell), rel=0.02)


def test_memory_that_the_cell_lets_go_of_is_room_unless_something_else_holds_it(kernel):
    kernel.ok("table = torch.empty(1200 << 20, dtype=torch.uint8, device='cuda')")
    again = "table = torch.empty(1200 << 20, dtype=torch.uint8, device='cuda')"
    assert fit(kernel, again)["fits"] is False
    assert fit(kernel, f"del table\n{again}")["fits"] is True
    kernel.ok("kept = {'rows': (table[:5],)}")
    assert fit(kernel, f"del table\n{again}")["fits"] is False


def test_a_model_in_ram_is_priced_on_the_card_whether_or_not_the_cell_moves_it(kernel):
    kernel.ok(MODEL.replace(".cuda()", ""))
    loop = LOOP.replace("STEPS", "3")
    moved, unmoved = fit(kernel, f"model.cuda()\n{loop}"), fit(kernel, loop.replace(", device='cuda'", ""))
    assert "asks for no card" in unmoved["notes"][0]
    real = real_peak(kernel, f"model.cuda()\n{loop}")
    assert [moved["peak_bytes"], unmoved["peak_bytes"]] == pytest.approx([real, real], rel=0.06)


@pytest.mark.parametrize("where", ["before", "in the cell", "keyword", "field"])
def test_the_largest_value_runs_and_one_a_tenth_larger_does_not(kernel, where):
    cell, name, setting = BRIEF_TRAINING, "batch_size", "batch_size = {}\n" + BRIEF_TRAINING
    if where == "in the cell":
        cell = setting.format(10**6)
    elif where == "keyword":
        cell = "def train(batch_size):" + BRIEF_TRAINING.replace("\n", "\n    ") + "\ntrain(batch_size=8)"
    elif where == "field":
        kernel.ok("config = {'rows': 3}")
        cell, name = BRIEF_TRAINING.replace("batch_size", "config['rows']"), "config[rows]"
    largest = fit(kernel, cell, f"--vary {name}")["largest"][name]
    assert kernel.eval("batch_size") == 4096
    kernel.ok(setting.format(largest))
    kernel.ok(fit_models.AFRESH)
    assert kernel.run(setting.format(int(1.1 * largest))).finding["kind"] == "gpu_oom"


def test_a_loader_that_exists_is_varied_too_and_the_answer_says_to_make_it_anew(kernel):
    loader = (
        "loader = torch.utils.data.DataLoader(torch.zeros(1, 64, 1024).expand(900, -1, -1), batch_size, num_workers=N)"
    )
    kernel.ok(f"batch_size = 4\n{loader.replace('N)', '2, pin_memory=True)')}")
    cell = f"{MODEL}for x in loader:\n    x = x.cuda(){STEP}"
    estimate = fit(kernel, cell, "--vary batch_size")
    assert "make it anew" in estimate["notes"][0]
    kernel.ok(f"batch_size = {estimate['largest']['batch_size']}\n{loader.replace('N)', '0)')}\n{cell}")
    assert kernel.eval("torch.cuda.max_memory_allocated()") > 0.7 * CARD_MIB * MIB


def test_a_value_that_changes_nothing_and_work_that_never_fits_get_no_largest(kernel):
    idle = fit(kernel, BRIEF_TRAINING.replace("batch_size", "8"), "--vary batch_size")
    assert (idle["largest"], "takes no more memory" in idle["notes"][0]) == (None, True)
    hopeless = fit(kernel, "big = torch.empty(1 << 30, device='cuda')\n" + BRIEF_TRAINING, "--vary batch_size")
    assert (hopeless["largest"], hopeless["notes"][0]) == (None, "It does not fit even with `batch_size = 1`.")


FOLLOWED = {
    "Gradient checkpointing": lambda cell: cell.replace(
        "loss = model(x)", "y = x\n    for block in model: y = checkpoint(block, y, use_reentrant=False)\n    loss = y"
    ),
    "Gradient accumulation": lambda cell: cell.replace("batch_size", "1024").replace("optimizer.zero_grad()", "pass"),
    "Mixed precision": lambda cell: cell.replace("loss =", "with torch.autocast('cuda', torch.bfloat16): loss ="),
    "A lighter optimiser": lambda cell: cell.replace("Adam", "Adafactor"),
}


def test_each_option_is_priced_as_it_runs(kernel):
    options = {it["label"].partition(":")[0]: it for it in fit(kernel, TRAINING)["options"]}
    assert {label: it["changes_results"] for label, it in options.items()} == dict(
        zip(FOLLOWED, (False, False, True, True))
    )
    assert "a batch of 1024, and a step after every 4" in options["Gradient accumulation"]["label"]
    for label, follow in FOLLOWED.items():
        kernel.ok(f"from torch.utils.checkpoint import checkpoint\ny = None\n{fit_models.AFRESH}")
        assert options[label]["peak_bytes"] == pytest.approx(real_peak(kernel, follow(BRIEF_TRAINING)), abs=42 * MIB), (
            label
        )


def test_options_that_the_work_has_already_are_not_offered(kernel):
    cell = TRAINING.replace("Adam", "SGD")
    for follow in (FOLLOWED["Gradient checkpointing"], FOLLOWED["Mixed precision"]):
        cell = follow(cell)
    options = fit(kernel, f"from torch.utils.checkpoint import checkpoint\n{cell}")["options"]
    assert [option["label"].partition(":")[0] for option in options] == ["Gradient accumulation"]


def test_growth_is_reported_and_added_up_over_the_turns_that_did_not_run(kernel):
    gathering = MODEL + "kept = []\n" + LOOP + "    kept.append(x)"
    short, long = (fit(kernel, gathering.replace("STEPS", steps)) for steps in ("60", "600"))
    assert (short["fits"], long["fits"], long["growth_bytes"]) == (True, False, 16 * MIB)
    assert "growing by 16 MiB with each turn of line 6" in long["problem"]
    endless = fit(kernel, gathering.replace("for step in range(STEPS)", "while True"))
    assert (endless["fits"], "fills the card in about" in endless["problem"]) == (None, True)
    assert short["peak_bytes"] == pytest.approx(real_peak(kernel, gathering.replace("STEPS", "60")), rel=0.05)


def test_growth_that_levels_off_or_is_dropped_each_epoch_is_not_added_up_further(kernel):
    queue = f"{MODEL}kept = __import__('collections').deque(maxlen=6)\n{LOOP}    kept.append(x)"
    estimate = fit(kernel, queue.replace("STEPS", "10**6"))
    assert (estimate["fits"], estimate["growth_bytes"]) == (True, 0)
    epoch = f"kept = []\n{LOOP}    kept.append(x)".replace("STEPS", "40").replace("\n", "\n    ")
    assert fit(kernel, f"{MODEL}for epoch in range(1000):\n    {epoch}")["fits"] is True


def test_what_follows_a_loop_is_counted_and_so_are_loops_in_earlier_functions(kernel):
    loop = LOOP.replace("STEPS", "10**9").replace("\n", "\n    ")
    kernel.ok(f"def train(model, optimizer):\n    {loop}\n    return 1")
    evaluation = "with torch.no_grad(): model(torch.randn(300_000 * done, 1024, device='cuda'))"
    assert fit(kernel, f"{MODEL}done = train(model, optimizer)")["fits"] is True
    assert fit(kernel, f"{MODEL}done = train(model, optimizer)\n{evaluation}")["fits"] is False
    assert kernel.eval("'__nbgpu_shortened__' in train.__code__.co_names") is False


def test_a_loop_that_accumulates_gradients_reaches_the_optimisers_state(kernel):
    cell = TRAINING.replace("optimizer.zero_grad()", "pass").replace(
        "optimizer.step()", "step % 9 == 8 and optimizer.step()"
    )
    assert held_mib(fit(kernel, cell), "optimizer") >= 64


@pytest.mark.parametrize(
    "loop", ["for batch_size in [8, 8, 8, 8, 8, 10**6]", "for batch_size in (int(1.5 ** n) for n in range(30))"]
)
def test_a_loop_over_settings_is_not_cut_short(kernel, loop):
    assert fit(kernel, TRAINING.replace("for step in range(10**9)", loop))["fits"] is False


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("y = x[x > 0]", "depends on the data"),
        ("y = x.long().unique()", "depends on the data"),
        ("y = torch.zeros(int((x > 0).sum()), 512, device='cuda')", "depends on a value"),
        ("y = torch.zeros(round(x.mean().item() * 100), 512, device='cuda')", "depends on a value"),
        ("y = F.one_hot(x.long())", "depends on a value|stopped"),
        ("if x.sum() > 0: y = torch.empty(1 << 28, device='cuda')", "depends on a value"),
        ("y = mystery(x)", "does not say what shape"),
        ("address = x.data_ptr()", "custom kernel"),
        ("y = x @ x[:3]", "RuntimeError"),
        ("nn.Linear(3, 3).cuda()(torch.ones(2, 3))", "same device"),
        ("torch.jit.script(nn.ReLU()).cuda()", "TorchScript"),
        ("y = undefined", "NameError"),
    ],
)
def test_what_cannot_be_dry_run_names_its_line(kernel, line, why):
    kernel.ok(
        "@torch.library.custom_op('tests::mystery', mutates_args=())\ndef mystery(x: torch.Tensor) -> torch.Tensor: ..."
    )
    estimate = fit(kernel, f"x = torch.randn(64, 64, device='cuda')\n{line}")
    assert (estimate["fits"], estimate["peak_bytes"]) == (None, None)
    assert f"line 3 (`{line}`)" in estimate["problem"]
    assert re.search(why, estimate["problem"])


@pytest.mark.parametrize(
    "lines",
    [
        "total = loss.item() * len(x); print(f'{total / 3:.2f} {(x > 0).sum().item():d}', float(loss), loss.tolist())",
        "assert not torch.isnan(loss) and torch.isfinite(x).all()",
        "assert loss > 0, 'negative'",
        "if loss.item() < 0.01: break",
        "if loss < 1e9: torch.save(model.state_dict(), 'best.pt')",
        "nn.utils.clip_grad_norm_(model.parameters(), 1); loss.detach().cpu().numpy().mean()",
        "torch.cuda.synchronize(); torch.cuda.empty_cache(); print(torch.cuda.memory_allocated())",
        "with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()): torch.cuda.Event(True).record()",
        "assert x.is_cuda and x.device.type == 'cuda' and x.cpu().device.type == 'cpu' and x.new_ones(1).is_cuda",
        "with torch.device('cuda'): assert torch.ones(3).sum().item() == 3 and torch.ones(3).is_cuda",
        "torch.distributions.Normal(x[0], 1).rsample(); torch.compile(model)(x)",
        "torch.vmap(lambda row: row.to(x.device) * x[0].cuda())(x)",
        "nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).cuda()(x).sum().backward()",
        "rnn = nn.utils.rnn; packed = rnn.pack_padded_sequence(x.view(8, 8, -1), torch.arange(1, 9), False, False)\n"
        "    rnn.pad_packed_sequence(nn.GRU(1024, 8).cuda()(packed)[0])[0].sum().backward()",
        "!exit 1\n    %time y = x + 1",
    ],
)
def test_ordinary_lines_of_a_training_loop_do_not_stop_it(kernel, lines):
    estimate = fit(kernel, f"{TRAINING}    {lines}".replace("batch_size", "64").replace("range(8)", "range(1)"))
    assert estimate["fits"] is True, estimate["problem"]


@pytest.mark.parametrize(
    "cell",
    [
        TRAINING + "    if (step + 1) % 500 == 0: model(torch.randn(10**6, 1024, device='cuda'))",
        TRAINING.replace("batch_size", "64 if step < 500 else 10**6"),
        f"{MODEL}with torch.no_grad():\n    rows = []\n"
        "    for _ in range(100): rows.append(model(torch.ones(256, 1024).cuda()))\n"
        "rows = torch.cat(rows); rows @ rows.T",
    ],
    ids=["a rare evaluation", "a later batch size", "what the loop has gathered"],
)
def test_what_the_first_turns_do_not_show_is_counted(kernel, cell):
    assert fit(kernel, cell)["fits"] is False


def test_an_error_after_a_loop_that_was_cut_short_leaves_the_answer_open(kernel):
    estimate = fit(kernel, f"losses = []{TRAINING}    losses.append(loss.item())\nlosses[10]")
    assert (estimate["fits"], "(`losses[10]`): IndexError" in estimate["problem"]) == (None, True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("LSTMCell(1024, 1024)", "15000, 1024"),
        ("GRUCell(1024, 1024)", "15000, 1024"),
        ("LSTM(512, 512, 2)", "20, 512, 512"),
    ],
)
def test_recurrent_layers(kernel, layer, shape):
    cell = f"model = nn.{layer}.cuda()\nmodel(torch.randn({shape}, device='cuda'))[0].sum().backward()"
    estimated, real = fit_models.estimated_and_real(kernel, cell)
    assert estimated == pytest.approx(real, rel=0.15)


def test_a_gradient_scaler_takes_its_steps(kernel):
    cell = BRIEF_TRAINING.replace("loss.backward()", "scaler.scale(loss).backward()")
    cell = cell.replace("optimizer.step()", "scaler.step(optimizer); scaler.update()")
    assert held_mib(fit(kernel, f"scaler = torch.amp.GradScaler()\n{cell}"), "optimizer") >= 64


def test_a_limit_and_a_neighbour_take_from_the_room(shared_machine, kernel):
    neighbour = shared_machine.neighbour(1600)
    try:
        assert fit(kernel, TRAINING)["fits"] is False
        assert fit(kernel, TRAINING, "--on 2GB")["fits"] is True
    finally:
        neighbour.kill()
        neighbour.wait()
    kernel.ok("%gpu_config --limit 256MB")
    estimate = fit(kernel, TRAINING)
    kernel.ok("%gpu_config --limit none")
    assert (estimate["fits"], estimate["room_bytes"] // MIB) == (False, 256)


def test_the_answer_has_the_bar_and_says_what_ran(kernel):
    (shown,) = kernel.ok(f"%%gpu_fit\n{TRAINING}    print('<b>loss</b>'); display(loss)").displays
    text = " ".join(shown["text/plain"].split())
    assert re.match(r"nbgpu: It fits: PyTorch would reserve \d+ MiB, and GPU 0 has room for 1\.9 GiB\. \[W+", text)
    assert text.endswith("the other Python did run.")
    assert "weights: model" in shown["text/html"]
    assert "<script>" not in kernel.ok("%%gpu_fit\ntorch.ones('<script>')").displays[0]["text/html"]


def test_the_function_gives_the_same_record(kernel):
    kernel.ok(
        f"import nbgpu\n{MODEL}\ndef train(net, opt, batch_size):\n    "
        + LOOP.replace("STEPS", "9**9").replace("\n", "\n    ")
    )
    by_call = kernel.eval(
        "__import__('json').dumps(nbgpu.estimate(train, model, optimizer, batch_size=4096).to_json())"
    )
    by_cell = kernel.ok("%%gpu_fit --json\ntrain(model, optimizer, batch_size=4096)").stdout.strip()
    assert by_call == by_cell
    assert '"fits": true' in by_call
    assert "takes a function" in kernel.run("nbgpu.estimate(3)").text


def test_a_finding_takes_its_batch_and_its_saving_from_a_dry_run_of_the_model_alone(kernel):
    # The failed pass has reached every weight, and few of the activations.
    light = "*(nn.Linear(16, 16) for _ in range(40))"
    model = f"model = nn.Sequential({light}, nn.Linear(16, 4096), *(nn.GELU() for _ in range(30)))"
    kernel.ok(f"{model}.cuda()\noptimizer = torch.optim.Adam(model.parameters())")
    kernel.ok("loader = torch.utils.data.DataLoader(torch.zeros(1, 64, 16).expand(512, -1, -1), batch_size=256)")
    finding = kernel.run(
        f"for x in loader:\n    x = x.cuda(); __import__('os').environ['TURNS'] = str(len(x)){STEP}"
    ).finding
    assert kernel.eval("[__import__('os').environ['TURNS'], len(optimizer.state)]") == ["256", 0]
    (fix,) = [action for action in finding["actions"] if action["label"].startswith("Use a batch of 32 in")]
    for cell in fix["cells"]:
        kernel.ok(cell)
    kernel.ok("torch.cuda.reset_peak_memory_stats()\n" + fix["cells"][-1])
    assert fix["saves_bytes"] == pytest.approx(7 * kernel.eval("torch.cuda.max_memory_allocated()"), rel=0.1)


@pytest.mark.parametrize(
    ("cell", "sentence"),
    [
        ("%gpu_fit", "first line of a cell"),
        ("%%gpu_fit --on 24\nx = 1", "ambiguous without a unit"),
        ("%%gpu_fit --on 50%\nx = 1", "is not the size of a card"),
        ("%%gpu_fit --vary 3x\nx = 1", "is not a variable"),
        ("%%gpu_fit --vary nothing\ntorch.ones(1).cuda()", "is not a whole number"),
        ("%%gpu_fit\nx = (", "not valid Python"),
        ("%%gpu_fit\nawait x", "Line 2 cannot be dry-run"),
    ],
)
def test_bad_input_gets_one_sentence(kernel, cell, sentence):
    result = kernel.run(cell)
    assert (result.status, sentence in result.stderr, result.stderr.count("\n")) == ("error", True, 1)


@pytest.mark.parametrize("uses_cudnn", [False, True], ids=["workspaces counted", "workspaces unseen"])
@pytest.mark.parametrize("limit", ["2GB", "3GB"])
def test_the_largest_batch_of_convolutions_runs_with_their_workspaces(machine, limit, uses_cudnn):
    """The simulator has no cuDNN, so the run takes the workspaces of PyTorch's own convolutions in both cases."""
    machine.gpu.set_cards(1, capability=["9.0"])
    kernel, cell = pytorch_kernel(machine), fit_models.with_batch_variable(fit_models.WORK["Convolutions"])
    kernel.ok(f"%gpu_config --limit {limit}\nbatch_size = 8\ntorch.backends.cudnn.enabled = {uses_cudnn}")
    if uses_cudnn:  # which would not need cuBLAS's workspaces, and those are for good
        kernel.ok("nn.Linear(8, 8, bias=False).cuda()(torch.ones(8, 8, device='cuda')).sum().backward()")
    largest = fit(kernel, cell, "--vary batch_size")["largest"]["batch_size"]
    kernel.ok(f"torch.backends.cudnn.enabled = False\nbatch_size = {largest}\n{cell}")
    kernel.ok(fit_models.AFRESH)
    assert kernel.run(f"batch_size = {largest + largest // 10 + 1}\n{cell}").finding["kind"] == "gpu_oom"
