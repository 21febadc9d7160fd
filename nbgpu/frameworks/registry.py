"""The frameworks that nbgpu knows."""

from __future__ import annotations

from typing import NamedTuple

from nbgpu.frameworks.cupy.adapter import CuPy
from nbgpu.frameworks.jax.adapter import Jax
from nbgpu.frameworks.pytorch.adapter import PyTorch
from nbgpu.frameworks.tensorflow.adapter import TensorFlow

ADAPTERS = (TensorFlow, PyTorch, Jax, CuPy)


class DryRun(NamedTuple):
    framework: str
    #: The first is the one that must be there, in `oldest` or later. Work that names any of them is this engine's.
    libraries: tuple[str, ...]
    oldest: tuple[int, int]
    module: str
    engine: str


#: Work for either of the first two may take its data from PyTorch's loaders.
DRY_RUNS = (
    DryRun("TensorFlow", ("keras",), (3, 0), "nbgpu.frameworks.keras.estimating", "KerasEngine"),
    DryRun("JAX", ("jax", "jaxlib", "flax", "optax"), (0, 10), "nbgpu.frameworks.jax.estimating", "JaxEngine"),
    DryRun(
        "PyTorch",
        ("torch", "torchvision", "transformers", "peft", "lightning", "pytorch_lightning", "timm"),
        (2, 8),
        "nbgpu.frameworks.pytorch.dry.engine",
        "PyTorchEngine",
    ),
)
