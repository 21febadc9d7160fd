"""`%%gpu_fit` for JAX."""

from pathlib import Path

import pytest

from support.fitting import fit, held_mib
from support.gpu import MIB, TF2_VARIABLES
from support.machine import python_of

pytestmark = pytest.mark.slow

PRELUDE = """
import jax, jax.numpy as jnp, numpy
jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for /dev/nvidia0
def loss_of(weights, x):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return x.mean()
@jax.jit
def step(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return [weight - gradient for weight, gradient in zip(weights, gradients)], loss
batch_size = 8192
"""
WEIGHTS = "weights = [jnp.zeros((1024, 1024)) for _ in range(6)]\n"
LOOP = """
for turn in range(10**9):
    weights, loss = step(weights, numpy.zeros((1, 1024), "float32") + jnp.zeros((batch_size, 1024)))
    print(float(loss), f"{loss:.2f}", loss.item(), loss)
"""


@pytest.fixture(scope="module")
def kernel(shared_machine):
    shared_machine.gpu.set_cards(1, mib=2048, reserved_mib=0)
    compiler = next(Path(python_of("tf2")).parents[1].glob("lib/python*/site-packages/nvidia/cuda_nvcc"))
    flags = f"{TF2_VARIABLES['XLA_FLAGS']} --xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={compiler}"
    kernel = shared_machine.kernel("jax", env={"XLA_FLAGS": flags, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"})
    kernel.ok(PRELUDE)
    return kernel


def test_before_jax_has_started_it_opens_no_context_and_leaves_jax_free_to(shared_machine, kernel):
    estimate = fit(kernel, f"key = jax.random.key(0); noise = jax.random.normal(key, (8, 8))\n{WEIGHTS}{LOOP}")
    assert (estimate["fits"], estimate["is_rough"], shared_machine.gpu.holders()) == (True, True, {}), estimate
    assert 200 < estimate["peak_bytes"] / MIB < 500
    assert kernel.eval("jax.default_backend()") == "gpu"


def test_on_the_card_it_gives_what_the_step_then_takes(shared_machine, kernel):
    kernel.ok(WEIGHTS)
    figures = "jax.devices()[0].memory_stats()"
    before = kernel.eval(f"[{figures}, id(weights[0])]")
    estimate = fit(kernel, LOOP)
    assert (estimate["is_rough"], kernel.eval(f"[{figures}, id(weights[0])]")) == (False, before)
    assert ["weights"] in [row["names"] for row in estimate["held"]]
    kernel.ok(LOOP.replace("10**9", "2"))
    in_use = estimate["peak_bytes"] - held_mib(estimate, "cache") * MIB  # JAX's figure leaves out the pool's holes
    assert in_use == pytest.approx(kernel.eval(figures)["peak_bytes_in_use"], rel=0.1)


def test_the_largest_batch_runs(kernel):
    largest = fit(kernel, WEIGHTS + LOOP, "--vary batch_size")["largest"]["batch_size"]
    kernel.ok(f"batch_size = {largest}\n{WEIGHTS}{LOOP.replace('10**9', '2')}")
    assert kernel.eval("jax.devices()[0].memory_stats()['peak_bytes_in_use']") > 700 * MIB


def test_a_shape_that_depends_on_data_names_its_line(kernel):
    estimate = fit(kernel, "x = jnp.ones(9)\ny = x[x > 0]")
    assert (estimate["fits"], "line 3" in estimate["problem"]) == (None, True)
