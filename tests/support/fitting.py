"""Kernels and questions for the tests of `%%gpu_fit`."""

from pathlib import Path

from support import fit_models
from support.machine import python_of
from support.notebooks import NO_COPYING

# PyTorch would compile some of these models' kernels with Triton, which needs a real driver.
_VARIABLES = {**NO_COPYING, "TORCH_DISABLE_NATIVE_JIT": "1", "HF_HUB_OFFLINE": "1"}
_SETTLED = "torch.backends.cudnn.enabled = False\nimport gc; gc.freeze()\n%xmode Minimal"


def pytorch_kernel(machine, environment="torch", env=None):
    kernel = machine.kernel(environment, env={**_VARIABLES, **(env or {})})
    kernel.ok(f"{fit_models.PLAIN_PRELUDE}\nimport torch._dynamo\n{_SETTLED}")
    return kernel


def kernel_with_model_libraries(machine):
    kernel = pytorch_kernel(machine)
    lent = next(Path(python_of("trainers")).parents[1].glob("lib/python*/site-packages"))
    kernel.ok(f"import sys; sys.path.append({str(lent)!r})\n{fit_models.PRELUDE}\nimport peft\ngc.freeze()")
    return kernel


def fit(kernel, cell, flags=""):
    return kernel.ok(f"%%gpu_fit --json {flags}\n{cell}").json()


def held_mib(estimate, category):
    return sum(row["bytes"] for row in estimate["held"] if row["category"] == category) / (1 << 20)


def keras_kernel(machine):
    kernel = machine.kernel("tf2", env=NO_COPYING)
    kernel.ok(f"{fit_models.KERAS_PRELUDE}\nimport gc; gc.freeze()\n%xmode Minimal")
    return kernel


def keras_estimated_and_real(kernel, cell):
    """The most in use, in bytes, since TensorFlow's pool never shrinks."""
    kernel.ok("model = x = y = None; keras.backend.clear_session(); tf.config.experimental.reset_memory_stats('GPU:0')")
    estimate = fit(kernel, cell)
    assert estimate["fits"], estimate["problem"]
    kernel.ok(cell.rstrip() + ";")
    in_use = sum(row["bytes"] for row in estimate["held"] if row["category"] != "cache")
    return in_use, kernel.eval("tf.config.experimental.get_memory_info('GPU:0')['peak']")
