"""What the server adds to a kernel's environment and command line at launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbgpu.frameworks.environment import environment, resolve
from nbgpu.probes.nvml import STARTING_SECONDS, read_gpus
from nbgpu.probes.visibility import visible_devices

_IPYKERNEL_MODULES = ("ipykernel", "ipykernel_launcher")
_LOAD_NBGPU = "--ext=nbgpu"


@dataclass(frozen=True)
class Defaults:
    """The admin's settings as typed, which rank below all of a user's. None leaves kernels alone."""

    growth: str | None = None
    limit: str | None = None
    park_after: str | None = None

    def variables(self) -> dict[str, str]:
        """For nbgpu in the kernel."""
        named = {
            "NBGPU_DEFAULT_GROWTH": self.growth,
            "NBGPU_DEFAULT_LIMIT": self.limit,
            "NBGPU_DEFAULT_PARK_AFTER": self.park_after,
        }
        return {name: value for name, value in named.items() if value is not None}

    def for_frameworks(self, environ: Mapping[str, str]) -> dict[str, str]:
        """For a kernel that never loads nbgpu. `environ` has `variables` in it. This may ask the driver."""
        if self.growth is None and self.limit is None:
            return {}
        resolved = resolve(environ, complain=lambda _: None)  # that is for the kernel to do
        devices = visible_devices(read_gpus(timeout=STARTING_SECONDS).devices, environ) if resolved.limit else ()
        largest = max((device.usable_bytes or 0 for device in devices), default=0)
        return environment(resolved, environ, largest or None)


def loading_nbgpu(command: list[str]) -> list[str]:
    """The command with nbgpu loaded at start-up, if it runs ipykernel, which only warns where nbgpu is missing."""
    runs_ipykernel = any(flag == "-m" and name in _IPYKERNEL_MODULES for flag, name in zip(command, command[1:]))
    # Old IPython takes this option once, and a second would displace the user's own.
    loads_an_extension = any(word.startswith("--ext") or "extra_extension" in word for word in command)
    return [*command, _LOAD_NBGPU] if runs_ipykernel and not loads_an_extension else command
