"""`%%gpu_fit` with torchvision, transformers, peft and Lightning."""

import pytest

from nbgpu.probes import processes
from support import fit_models
from support.fitting import fit, held_mib, kernel_with_model_libraries
from support.gpu import MIB

pytestmark = pytest.mark.slow

TINY = "model = transformers.GPT2LMHeadModel(transformers.GPT2Config(2000, 128, 256, 2, 4))"


@pytest.fixture(scope="module")
def kernel(shared_machine):
    shared_machine.gpu.set_cards(1)
    return kernel_with_model_libraries(shared_machine)


def test_seven_billion_parameters_take_little_ram_and_no_context(shared_machine, kernel):
    ram = processes.ram_bytes(kernel.pid)
    estimate = fit(kernel, f"model = {fit_models.SEVEN_BILLION}.half().cuda()\nmodel(torch.ones(1, 512).long().cuda())")
    assert (estimate["fits"], round(held_mib(estimate, "weights") / 1024)) == (False, 13)
    assert processes.ram_bytes(kernel.pid) - ram < 500 * MIB
    assert shared_machine.gpu.holders() == {}


@pytest.mark.parametrize("name", ["ResNet-18, inference", "GPT-2, small, autocast", "Llama, small, LoRA"])
def test_the_peak_is_that_of_the_run(kernel, name):
    estimated, real = fit_models.estimated_and_real(kernel, fit_models.WORK[name])
    assert estimated == pytest.approx(real, rel=0.02)


def test_a_trainer_is_followed_and_leaves_the_checkpoint_that_it_was_loaded_from(shared_machine, kernel):
    kernel.ok(f"{fit_models.AFRESH}\n{TINY}\nmodel.save_pretrained('tiny')\nfrom transformers import Trainer")
    kernel.ok("rows = [{'input_ids': torch.ones(128).long(), 'labels': torch.ones(128).long()}] * 4096")
    files = {path: path.read_bytes() for path in (shared_machine.work / "tiny").iterdir()}
    cell = """
model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
settings = transformers.TrainingArguments("tiny", per_device_train_batch_size=64, bf16=True, save_steps=2, report_to=[])
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
trainer.save_model()"""
    estimate = fit(kernel, cell)
    assert (estimate["fits"], estimate["is_rough"]) == (True, False), estimate
    assert {path: path.read_bytes() for path in (shared_machine.work / "tiny").iterdir()} == files
    assert "gradient_checkpointing_enable" in estimate["options"][0]["label"]
    assert "accumulation" in estimate["options"][1]["label"]
    kernel.ok(cell.replace("save_steps=2", "max_steps=3"))
    assert estimate["peak_bytes"] == pytest.approx(kernel.eval("torch.cuda.max_memory_reserved()"), rel=0.1)
    kernel.ok(f"del trainer\n{fit_models.AFRESH}")


def test_generation_runs_to_its_longest(kernel):
    cell = f"{TINY}.cuda().eval()\nmodel.generate(torch.ones(512, 4).long().cuda(), max_new_tokens=TOKENS)"
    short, long = (fit(kernel, cell.replace("TOKENS", tokens)) for tokens in ("2", "20"))
    assert (short["fits"], long["fits"]) == (True, True), long["problem"]
    cache_for_each_token = 512 * 256 * 2 * 2 * 4
    assert long["peak_bytes"] > short["peak_bytes"] + 0.9 * 18 * cache_for_each_token


def test_lightning_is_left_once_its_peak_has_settled(shared_machine, kernel):
    kernel.ok("""
import pytorch_lightning as pl
class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2048, 2048)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = torch.utils.data.DataLoader(torch.zeros(640, 2048), 8)""")
    estimate = fit(kernel, "pl.Trainer(accelerator='gpu', max_epochs=10**6).fit(Net(), loader)")
    assert (estimate["fits"], held_mib(estimate, "optimizer") >= 32) == (True, True), estimate
    assert (round(held_mib(estimate, "weights")), list(shared_machine.work.glob("lightning_logs"))) == (16, [])
