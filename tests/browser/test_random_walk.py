"""A user who does things in no order. After each step, the panel is held against the driver and the kernel.

NBGPU_SEED=7 takes another walk.
"""

import collections
import os
import random

import psutil

from nbgpu.units import MIB, format_bytes
from support.browser import LOAD_AND_HOLD, RESTART, button
from support.waiting import wait_for

#: A second run takes nothing, and the cell still holds what the first took.
CELLS = (LOAD_AND_HOLD, "if 'a' not in globals(): a = hold(300)", "if 'b' not in globals(): b = hold(700)")
MOST_NOTEBOOKS = 3

READ_PANEL = """() => {
    const all = (scope, selector) => [...(scope?.querySelectorAll(selector) ?? [])];
    const text = (scope, selector) => scope?.querySelector(selector)?.textContent ?? null;
    const panel = document.querySelector('#nbgpu-panel');
    const current = panel.querySelector('section');
    const cells = jupyterapp.shell.currentWidget?.content?.widgets?.slice(1) ?? [];
    const status = document.querySelector('.nbgpu-status');
    return {
        name: text(current, 'strong') ?? text(panel, 'div.nbgpu-current'),
        held: text(current, '.nbgpu-headline strong'),
        status: status.offsetParent ? status.textContent : null,
        state: text(current, '.nbgpu-state')?.split(' ')[0] ?? null,
        limit: all(current, '.nbgpu-facts div').find(it => text(it, 'dt') === 'Limit')?.lastChild.textContent ?? null,
        top: all(current, '.nbgpu-cells .nbgpu-figure').map(it => it.textContent),
        badges: cells.map(cell => text(cell.node, '.nbgpu-badge')?.split(' · ')[0] ?? null),
        variables: all(current, '.nbgpu-variables').length,
        card: all(panel.querySelector('.nbgpu-card'), '.nbgpu-legend li').map(it => it.textContent).sort(),
        others: all(panel, 'li[data-kernel] > :first-child').map(it => it.textContent).sort(),
    };
}"""
ASK_KERNEL = """async expression => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const reply = await kernel.requestExecute({ code: '', silent: true, user_expressions: { expression } }).done;
    return reply.content.user_expressions.expression.data['text/plain'];
}"""
IS_LOADED = "'nbgpu' in get_ipython().extension_manager.loaded"
LIMIT = "int(__import__('os').environ.get('CUPY_GPU_MEMORY_LIMIT', 0))"


class Walk:
    def __init__(self, lab, seed):
        self.lab, self.random = lab, random.Random(seed)
        self.paths, self.front, self.made = [], None, 0
        #: By pid, so each belongs to one process: the MiB that each cell took, and whether variables are listed.
        self.taken, self.listing = collections.defaultdict(dict), set()
        #: By kernel id, since a limit outlives restarts.
        self.limits = {}

    def open(self):
        if len(self.paths) < MOST_NOTEBOOKS:
            self.paths.append(self._new_name())
            self.lab.open(self.paths[-1], *CELLS)
            self.front = self.paths[-1]
        else:
            self._show(self.random.choice(self.paths))

    def run(self):
        index, pid = self.random.choice((1, 2)), self._pid()
        before = self.lab.machine.gpu.holders().get(pid, 0)
        self.lab.run(0, index)
        self.taken[pid].setdefault(index, self.lab.machine.gpu.holders()[pid] - before)
        self.listing.discard(pid)

    def list_variables(self):
        button(self.lab.current, "Largest variables").click()
        self.lab.current.locator(".nbgpu-variables").wait_for()
        self.listing.add(self._pid())

    def limit(self):
        mib = self.limits[self._kernels()[self.front]] = self.random.randrange(2, 8) * 1024
        self.lab.current.locator("summary", has_text="Settings").evaluate("it => (it.parentNode.open = true)")
        self.lab.current.get_by_role("textbox", name="Limit").fill(f"{mib}MB")
        button(self.lab.current, "Apply").click()
        self.lab.current.get_by_role("status").get_by_text(f"limit {format_bytes(mib * MIB)}").wait_for()
        self.listing.discard(self._pid())

    def slow_down_the_driver(self):
        """To a real one's pace, at which a cell's figures come after its reply."""
        self.lab.machine.gpu.set_faults(delay_ms=10)

    def rename(self):
        old, new = self.random.choice(self.paths), self._new_name()
        self.lab.rename(old, new)
        self.paths[self.paths.index(old)] = new
        self.front = new if self.front == old else self.front
        wait_for(lambda: self.lab.page.title() and old not in self._kernels(), "the session to follow its file")

    def close(self):
        self.lab.close_notebook()
        self._show(self.random.choice(self.paths))

    def restart(self):
        old = self._pid()
        button(self.lab.current, RESTART).click()
        wait_for(lambda: self._pid() not in (None, old), "a new process")
        self.lab.current.get_by_role("status").get_by_text("Restarted").wait_for()

    def restart_as_jupyterlab_does(self):
        self.lab.restart_as_jupyterlab_does()

    def reload(self):
        def idle_times():
            return {row["id"]: row["idle_since"] for row in self.lab.server.snapshot()["kernels"]}

        self.lab.save()
        before = wait_for(lambda: all((times := idle_times()).values()) and times, "every kernel to be idle")
        self.lab.reload()
        self._show(self.front)
        self.lab.open_panel()
        self.listing.clear()
        wait_for(lambda: before.items() <= idle_times().items(), "the idle times to be as they were")

    def shut_down(self):
        self.lab.command("nbgpu:shut-down")
        button(self.lab.dialog, "Shut down").click()
        wait_for(lambda: self.front not in self._kernels(), "the kernel to end")
        self.check("with no kernel")
        self.close()

    def check(self, story):
        seen = {}

        def agrees():
            seen.update(panel=self.lab.page.evaluate(READ_PANEL), truth=self._truth(*inside))
            return seen["panel"] == seen["truth"]

        inside = self._ask_kernel()
        try:
            wait_for(agrees, "the panel to agree")
        finally:
            assert seen["panel"] == seen["truth"], story

    def _ask_kernel(self):
        kernel_id = self._kernels().get(self.front)
        if kernel_id is None:
            return False, None
        self.lab.wait_until_idle()
        is_loaded, limit = (self.lab.page.evaluate(ASK_KERNEL, expression) for expression in (IS_LOADED, LIMIT))
        assert int(limit) == self.limits.get(kernel_id, 0) * MIB
        assert is_loaded == "True" or not int(limit)
        return is_loaded == "True", int(limit)

    def _truth(self, is_loaded, limit):
        holders = self.lab.machine.gpu.holders()
        held = {path: holders.get(self._pid(path), 0) * MIB for path in self._kernels()}
        is_running, pid = self.front in held, self._pid()
        figure = format_bytes(held[self.front]) if is_running else None
        taken = {index: f"+{format_bytes(mib * MIB)}" for index, mib in self.taken[pid].items()}
        return {
            "name": self.front if is_running else f"{self.front} has no kernel.",
            "held": figure,
            "status": figure and f"GPU: {figure}",
            "state": "idle" if is_running else None,
            "limit": (format_bytes(limit) if limit else "none") if is_loaded else None,
            "top": [taken[index] for index in sorted(taken, key=self.taken[pid].get, reverse=True)],
            "badges": [f"GPU {taken[index]}" if index in taken else None for index in (1, 2)],
            "variables": int(pid in self.listing),
            "card": sorted(path + format_bytes(count) for path, count in held.items() if count),
            "others": sorted(
                path + (format_bytes(count) if count else "–") for path, count in held.items() if path != self.front
            ),
        }

    def _show(self, path):
        self.lab.show(path)
        self.lab.wait_until_idle()
        self.front = path

    def _new_name(self):
        self.made += 1
        return f"walk {self.made}.ipynb"

    def _kernels(self):
        """As Jupyter itself lists them."""
        return {it["path"]: it["kernel"]["id"] for it in self.lab.server.get("api/sessions").json() if it["kernel"]}

    def _pid(self, path=None):
        name = f"kernel-{self._kernels().get(path or self.front)}.json"
        return next((pid for pid in self.lab.server.kernel_pids() if name in command_of(pid)), None)


def command_of(pid):
    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.NoSuchProcess:
        return ""


def test_the_panel_agrees_with_the_driver_and_the_kernel_after_every_step(lab):
    seed = int(os.environ.get("NBGPU_SEED", "1"))
    walk = Walk(lab, seed)
    steps = ["open", "rename", "restart", "restart_as_jupyterlab_does", "list_variables", "close"] * 2
    steps += ["run"] * 9 + ["limit", "reload", "shut_down"]
    walk.random.shuffle(steps)
    steps.insert(len(steps) // 2, "slow_down_the_driver")
    done = []
    for step in ["open", "run", *steps]:
        done.append(step)
        getattr(walk, step)()
        walk.check(f"seed {seed}: {', '.join(done)}")
    assert any(walk.taken.values())
    # JupyterLab itself logs the requests that a reload or a shutdown cuts off.
    lab.errors[:] = [error for error in lab.errors if "nbgpu" in error]
