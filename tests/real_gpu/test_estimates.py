"""`%%gpu_fit` against the run itself, with cuDNN's workspaces, which the simulator lacks."""

import importlib.util
import os

import pytest

from support import fit_models
from support.gpu import MIB
from support.installed_frameworks import FRAMEWORKS, release_of
from support.real_card import DRIFT_MIB

pytestmark = pytest.mark.real_gpu

LIBRARIES = ("torchvision", "transformers", "peft")


def pytorch_kernel(card, note):
    note("PyTorch", release_of(FRAMEWORKS[0], card))
    kernel = card.kernel(env={"CUDA_VISIBLE_DEVICES": card.env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]})
    kernel.ok(f"{fit_models.PLAIN_PRELUDE}\ntorch.backends.cudnn.enabled = {'FAKEGPU_DIR' not in os.environ}")
    return kernel


def test_estimates_open_no_context_and_are_near_the_real_peaks(card, note):
    idle, kernel = card.used_mib(), pytorch_kernel(card, note)
    assert kernel.ok(f"%%gpu_fit --json\n{fit_models.WORK['MLP, autocast']}").json()["fits"]
    assert card.used_mib() - idle < DRIFT_MIB
    has_libraries = all(map(importlib.util.find_spec, LIBRARIES))
    kernel.ok(fit_models.PRELUDE if has_libraries else "")
    errors = []
    for name, cell in fit_models.WORK.items():
        if has_libraries or not any(library in cell for library in LIBRARIES):
            estimated, real = fit_models.estimated_and_real(kernel, cell)
            note(name, f"{estimated // MIB} for {real // MIB} MiB")
            errors.append(abs(estimated / real - 1))
    note("MiB outside PyTorch's pool", card.used_mib() - idle - kernel.eval("torch.cuda.memory_reserved() >> 20"))
    assert sorted(errors)[len(errors) // 2] < 0.03


@pytest.mark.parametrize("name", ["Convolutions", "TransformerEncoder"])
def test_the_largest_batch_runs_under_a_limit_and_one_a_tenth_larger_does_not(card, note, name):
    kernel = pytorch_kernel(card, note)
    cell = fit_models.with_batch_variable(fit_models.WORK[name])
    kernel.ok("%gpu_config --limit 3GB\nbatch_size = 8")
    largest = kernel.ok(f"%%gpu_fit --vary batch_size --json\n{cell}").json()["largest"]["batch_size"]
    note("largest", largest)
    kernel.ok(f"batch_size = {largest}\n{cell}")
    kernel.ok(fit_models.AFRESH)
    assert kernel.run(f"batch_size = {largest + largest // 10 + 1}\n{cell}").finding["kind"] == "gpu_oom"
