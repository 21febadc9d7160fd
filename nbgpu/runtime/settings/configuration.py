"""This kernel's settings: read at load, changed by `%gpu_config`, and handed over to the kernel's next process."""

from __future__ import annotations

import dataclasses
import os
from typing import Mapping

from nbgpu.frameworks import cuda
from nbgpu.frameworks.environment import SWITCHES, resolve, respecting_switches
from nbgpu.frameworks.running import Frameworks
from nbgpu.frameworks.tensorflow.adapter import TF_GROWTH
from nbgpu.frameworks.variables import Variables, is_ours
from nbgpu.journal import HANDOVER, Handover
from nbgpu.model import DEFAULT_SOURCE, Device, InForce, Settings
from nbgpu.model.usage import Late
from nbgpu.probes.nvml import STARTING_SECONDS, read_gpus
from nbgpu.probes.nvml.problems import NO_ANSWER
from nbgpu.probes.visibility import visible_devices
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.settings import wording
from nbgpu.settings import marked, users_own, with_value
from nbgpu.units import BadInput, format_bytes

CHANGED_HERE = "%gpu_config"

_NAMES = ("growth", "limit", "device")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class Configuration:
    def __init__(self, run: OwnRun, frameworks: Frameworks) -> None:
        self._run, self._frameworks = run, frameworks
        self._settings = Settings()
        #: What `_settings.device` came to, which is in force unless it came too late.
        self._chosen: dict[str, str] = {}
        self._choice_is_written = False
        self._running_on: list[str | None] = []
        self._device_variables = Variables(_DEVICE_VARIABLES)

    @property
    def settings(self) -> Settings:
        """The user can set a framework's or CUDA's own variable at any time, so those are looked at anew."""
        if self._choice_is_written and not is_ours(_DEVICE_VARIABLES[0]):
            self._settings = dataclasses.replace(self._settings, device=None, device_source=DEFAULT_SOURCE)
            self._chosen, self._choice_is_written = {}, False
        return respecting_switches(self._settings, os.environ)

    def start(self, config: Mapping[str, object] | None) -> None:
        self._take_over(resolve(os.environ, config, complain=self._run.voice.say), {})

    def resume(self) -> None:
        """For a kernel that has only now learnt whose successor it is."""
        self._take_over(self.settings, self._chosen)

    def _take_over(self, settings: Settings, chosen: dict[str, str]) -> None:
        left = self._run.store.get(self._run.lasting_id, HANDOVER, Handover) if self._run.lasting_id else None
        if left is not None:
            settings = _with_changes_of(left.settings, settings)
            is_same = settings.device and settings.device == left.settings.device
            chosen = {
                name: left.environment[name] for name in _DEVICE_VARIABLES if is_same and name in left.environment
            }
        if not chosen:
            try:
                chosen = self._choose(settings.device)
            except BadInput as error:
                self._run.voice.say(f"ignoring {settings.device_source}: {error}")
                settings, chosen = dataclasses.replace(settings, device=None, device_source=DEFAULT_SOURCE), {}
        self._apply(settings, chosen)
        # After %reload_ext a framework may keep a limit that nobody is asking to lift.
        late = [entry for entry in self.too_late() if entry.name != "limit" or settings.limit]
        if late or chosen or left is not None:
            self._leave_handover()
        if late:
            self._report(late)

    def change(self, limit: str | None = None, device: str | None = None, growth: bool | str | None = None) -> None:
        """Raises BadInput before anything has changed."""
        typed = {name: text for name, text in zip(_NAMES, (growth, limit, device)) if text is not None}
        settings = self.settings
        for name, text in typed.items():
            settings = with_value(settings, name, text, CHANGED_HERE)
        # Once the chosen card is in use it looks the fuller one, and running the cell again must not move the kernel.
        stays = device is None or (settings.device == self._settings.device and cuda.is_initialised())
        self._apply(settings, self._chosen if stays else self._choose(settings.device))
        self._leave_handover()
        for sentence in self._without_effect(settings, typed):
            self._run.voice.say(sentence)
        late = [entry for entry in self.too_late() if entry.name in typed]
        if late:
            self._report(late)

    def describe(self) -> str:
        return wording.clause(self.settings, self._chosen, self.too_late())

    def table(self) -> str:
        late = [*self.too_late(), *self._users_late_variables()]
        return wording.table(self.settings, self._chosen, late, self._frameworks.remarks())

    def too_late(self) -> list[Late]:
        """The settings that wait for a restart."""
        late = [wording.late_in(*entry) for entry in self._frameworks.too_late()]
        if self.settings.device_source != DEFAULT_SOURCE and not self._can_use(self._chosen):
            late.append(wording.late_device(cuda.cards(), read_gpus()))
        return late

    def publish(self) -> None:
        """Tells the journal what is asked for, and what is in force."""
        journal, settings, in_force = self._run.journal, self.settings, self._in_force()
        if (settings, in_force) != (journal.info.settings, journal.info.in_force):
            journal.update_info(settings=settings, in_force=in_force)

    def handover(self) -> Handover:
        settings = self.settings
        return Handover(settings, {**self._frameworks.environment(settings), **marked(self._chosen, os.environ)})

    def stop(self) -> None:
        self._frameworks.uninstall()
        self._device_variables.undo()
        for name in filter(None, {self._run.kernel_id, self._run.lasting_id}):
            self._run.store.drop(name, HANDOVER)

    def _report(self, late: list[Late]) -> None:
        from nbgpu.diagnosis.late_settings import too_late

        self._run.report(too_late(wording.values(self.settings, {}), late))

    def _users_late_variables(self) -> list[Late]:
        """The table gives the user's own variables as sources, though one that was set too late does nothing."""
        settings, late = self.settings, []
        for framework, fixed in self._frameworks.fixed().items():
            if fixed.growth and SWITCHES.get(settings.growth_source) == framework:
                late.append(wording.late_in(framework, fixed, "growth"))
        if settings.device_source == DEFAULT_SOURCE and _DEVICE_VARIABLES[0] in os.environ and not self._can_use({}):
            late.append(wording.late_device(cuda.cards(), read_gpus()))
        return late

    def _apply(self, settings: Settings, chosen: dict[str, str]) -> None:
        self._settings, self._chosen = settings, chosen
        self._choice_is_written = False
        if self._can_use(chosen):
            self._device_variables.write(chosen)
            self._choice_is_written = bool(chosen)
        self._frameworks.apply(self.settings)
        self.publish()

    def _in_force(self) -> InForce:
        settings, late = self.settings, self._frameworks.too_late()
        values = {"growth": settings.growth, "limit": settings.limit}
        values.update({name: getattr(fixed, name) for _, fixed, name in late})
        waiting = tuple(dict.fromkeys(entry.name for entry in self.too_late()))
        return InForce(device=self._visible_cards(), waiting=waiting, **values)  # type: ignore[arg-type]

    def _visible_cards(self) -> str | None:
        if not cuda.is_initialised():
            return os.environ.get(_DEVICE_VARIABLES[0])
        if not self._running_on:  # it cannot change any more, and the driver may be slow
            devices = read_gpus().devices
            used = [str(device.index) for device in devices if device.uuid in cuda.order()]
            if not used:
                return os.environ.get(_DEVICE_VARIABLES[0])
            self._running_on.append(",".join(used) if len(used) < len(devices) else None)
        return self._running_on[0]

    def _choose(self, device: str | None) -> dict[str, str]:
        if device is None:
            return {}
        from nbgpu.control.sharing.devices import choose

        gpus = read_gpus(timeout=STARTING_SECONDS)
        if gpus.is_unanswered:
            return self._choose_unseen(device)
        after_restart = dataclasses.replace(gpus, devices=tuple(map(_without_this_process, gpus.devices)))
        return choose(device, after_restart, users_own(os.environ))

    def _choose_unseen(self, device: str) -> dict[str, str]:
        """Numbers need no driver, unless they must be found among the cards that the user's own variable leaves."""
        numbers = device.split(",")
        if device == "auto" or _DEVICE_VARIABLES[0] in users_own(os.environ) or len(set(numbers)) < len(numbers):
            raise BadInput(f"{NO_ANSWER.rstrip('.')}, so no GPU was chosen; try %gpu_config --device {device} later.")
        self._run.voice.say(f"{NO_ANSWER.rstrip('.')}, so device {device} is taken unchecked.")
        return dict(zip(_DEVICE_VARIABLES, (device, "PCI_BUS_ID")))

    def _can_use(self, chosen: Mapping[str, str]) -> bool:
        if not cuda.is_initialised():
            return True
        devices = read_gpus().devices
        if chosen and not devices:
            return all(os.environ.get(name) == value for name, value in chosen.items())
        wanted = [device.uuid for device in visible_devices(devices, {**users_own(os.environ), **chosen})]
        running = [card.uuid for card in cuda.cards()]
        if chosen:
            return wanted == running
        # With no choice made CUDA numbers the fastest card first, so among unlike cards only the count can be compared.
        all_alike = len({device.name for device in devices}) == 1
        return not devices or (set(wanted) == set(running) if all_alike else len(wanted) == len(running))

    def _without_effect(self, settings: Settings, typed: Mapping[str, object]) -> list[str]:
        sentences = []
        own = users_own(os.environ)
        switch = TF_GROWTH if own.get(TF_GROWTH) == "true" and not settings.growth else self.settings.growth_source
        if "growth" in typed and switch in own:
            sentences.append(f"your own {switch}={own[switch]} still decides growth for its framework.")
        if "limit" in typed and settings.limit and not settings.limit.is_share:
            largest = cuda.largest_card_bytes()
            if largest and settings.limit.amount >= largest:
                sentences.append(
                    f"{settings.limit} is more than the card's {format_bytes(largest)}, so it limits nothing."
                )
        for pool in self._frameworks.pools() if "limit" in typed else ():
            if pool.limit_bytes and (pool.held_bytes or 0) > pool.limit_bytes:
                held = format_bytes(pool.held_bytes)
                sentences.append(f"{pool.framework} already holds {held}; the limit only keeps it from taking more.")
        return sentences

    def _leave_handover(self) -> None:
        """The verdict on a death looks for it under the kernel's own id."""
        for name in filter(None, {self._run.kernel_id, self._run.lasting_id}):
            self._run.store.put(name, HANDOVER, self.handover())


def _without_this_process(device: Device) -> Device:
    """A choice made while this kernel holds memory takes effect only after the restart that frees it."""
    own = sum(process.used_bytes or 0 for process in device.processes if process.pid == os.getpid())
    return device if device.free_bytes is None else dataclasses.replace(device, free_bytes=device.free_bytes + own)


def _with_changes_of(earlier: Settings, settings: Settings) -> Settings:
    """Only what the user changed by hand is carried over, so that an edited config file takes effect."""
    changed = [name for name in _NAMES if getattr(earlier, f"{name}_source") == CHANGED_HERE]
    fields = [field for name in changed for field in (name, f"{name}_source")]
    return dataclasses.replace(settings, **{field: getattr(earlier, field) for field in fields})
