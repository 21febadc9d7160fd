"""The magics. Each calls one thing and shows the result."""

from nbgpu.kernel.magics import controls, parking, views

_MODULES = (views, controls, parking)
MAGICS = {name: magic for module in _MODULES for name, magic in vars(module).items() if name[:4] == "gpu_"}
