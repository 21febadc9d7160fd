"""Saves, restarts, restores, cells, interrupts and kills in a seeded order. A stash goes only when it may.

Each value is `[name, serial]`, so that any variable shows which assignment it came from.
"""

import json
import os
import random

import pytest

from support.keeping import TRIPWIRE_MODULE, notebook, restart, stashes
from support.waiting import wait_for

SEEDS = [int(seed) for seed in os.environ.get("NBGPU_TEST_SEEDS", "1 2").split()]
NAMES = ("a", "b", "c", "d")
STEPS = 45
WIRE = "wire = __import__('tripwire').Tripwire({!r})\n"


class Story:
    def __init__(self, machine, seed):
        (machine.work / "tripwire.py").write_text(TRIPWIRE_MODULE)
        self.machine, self.random = machine, random.Random(seed)
        self.kernel, self.neighbour = notebook(machine), notebook(machine, "neighbour.ipynb")
        self.log = []
        #: What the kernel has, and what has been saved and not yet released from that promise.
        self.live, self.owed = {}, set()
        #: The values that this process has saved, and so may replace with newer ones.
        self.known = set()

    def run(self, code, kernel=None):
        self.log.append(code)
        result = (kernel or self.kernel).run(code)
        if result.status == "died":
            self.kill()
        return result

    def told(self):
        return "\n--\n".join(self.log)

    def read(self, kernel):
        values = kernel.eval(f"{{name: globals()[name] for name in {NAMES} if name in globals()}}")
        assert all(value[0] == name for name, value in values.items()), self.told()
        return {name: tuple(value) for name, value in values.items()}

    def on_disk(self):
        """Each stash with its variables' names, by the documented format."""
        found = {}
        for stash in (path for path in stashes(self.machine) if not path.suffix):
            settled = stash / "settled.json"
            gone = json.loads(settled.read_text())["names"] if settled.exists() else []
            variables = json.loads((stash / "manifest.json").read_text())["variables"]
            found[stash.name[:12]] = [each["name"] for each in variables if each["name"] in {*NAMES} - {*gone}]
        return found

    def recoverable(self):
        """Asks another notebook, which must itself use nothing up."""
        values = set()
        for stash_id, names in self.on_disk().items():
            if names:
                self.neighbour.ok(f"%reset -f\n%gpu_restore --from {stash_id} {' '.join(names)}")
                values.update(self.read(self.neighbour).values())
        return values

    def check(self):
        self.live = self.read(self.kernel)
        gone = self.owed - self.recoverable()
        assert gone <= set(self.live.values()), self.told()
        self.owed -= gone

    def saved(self, names):
        values = {self.live[name] for name in names}
        self.owed = (self.owed - {value for value in self.known if value[0] in names}) | values
        self.known |= values

    def assign(self):
        name = self.random.choice(NAMES)
        self.run(f"{name} = [{name!r}, {len(self.log)}]")

    def delete(self):
        self.run(f"globals().pop({self.random.choice(NAMES)!r}, None);")

    def keep(self):
        names = self.random.sample(sorted(self.live), min(len(self.live), self.random.choice([0, 0, 1, 2])))
        assert self.run(f"%gpu_keep {' '.join(names)}").status == "ok", self.told()
        self.saved(names or list(self.live))

    def keep_and_restart(self):
        self.run("%gpu_restart --keep" + self.random.choice(["", "\n%gpu_restore --force", "\na = ['a', -1]"]))
        self.saved(list(self.live))
        wait_for(lambda: not self.kernel.manager.is_alive(), "the kernel to exit")
        before = self.live
        self.kill()
        self.check()
        self.restore(options="")
        assert before.items() <= self.read(self.kernel).items(), self.told()

    def keep_and_be_stopped(self):
        action = self.random.choice(["interrupt saving", "interrupt saving", "die saving"])
        assert self.run(WIRE.format(action) + "%gpu_keep").status != "ok", self.told()
        self.run("globals().pop('wire', None);")

    def restore(self, options=None):
        options = self.random.choice(["", "--gpu", "--force", *NAMES[:2]]) if options is None else options
        self.bring_back(options)
        if options != "--force":
            assert self.live.items() <= self.read(self.kernel).items(), self.told()

    def bring_back(self, options):
        """What has reached the kernel is safe, whatever the user then does to it."""
        self.kernel.ok("get_ipython().before = dict(globals())")
        result = self.run(f"%gpu_restore {options}")
        if result.status != "died":
            is_new = "globals()[name] is not get_ipython().before.get(name)"
            arrived = self.kernel.eval(f"[globals()[name] for name in {NAMES} if name in globals() and {is_new}]")
            self.owed -= set(map(tuple, arrived))
        return result

    def restore_and_be_stopped(self):
        action = self.random.choice(["interrupt loading", "interrupt loading", "die loading"])
        assert self.run(WIRE.format(action) + "%gpu_keep\ndel wire").status == "ok", self.told()
        self.saved(list(self.live))
        (self.machine.work / "armed").touch()
        assert self.bring_back("--force").status != "ok", self.told()
        (self.machine.work / "armed").unlink()
        self.run("%gpu_restore --discard wire")

    def discard(self):
        name = self.random.choice(NAMES)
        self.run(f"%gpu_restore --discard {name}")
        self.owed = {value for value in self.owed if value[0] != name}

    def kill(self):
        self.log.append("(a new process)")
        restart(self.kernel)
        self.live, self.known = {}, set()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stash_goes_only_once_its_variables_are_safe_or_dropped(machine, seed):
    story = Story(machine, seed)
    rare = [story.keep_and_restart, story.keep_and_be_stopped, story.restore_and_be_stopped, story.kill, story.discard]
    steps = [*rare * 2, *[story.delete] * 4, *[story.keep] * 8, *[story.restore] * 7]
    steps += [story.assign] * (STEPS - len(steps))
    story.random.shuffle(steps)
    for step in steps:
        step()
        story.check()
