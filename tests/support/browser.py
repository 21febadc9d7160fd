"""JupyterLab in a real Chromium, used as a person would use it."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from support.hub import Hub
from support.kernel import CELL_TIMEOUT, IMPORT_HOLD
from support.server import Server
from support.waiting import PATIENCE_SECONDS, wait_for

LABEXTENSION = Path(__file__).resolve().parents[2] / "labextension"
AXE = LABEXTENSION / "node_modules" / "axe-core" / "axe.min.js"
OUR_ELEMENTS = ".nbgpu, .nbgpu-badge, .nbgpu-dialog, .nbgpu-estimate"
LOAD_AND_HOLD = f"%load_ext nbgpu\n{IMPORT_HOLD}"
RESTART = "Restart (variables are lost)"
#: Runs if a page takes it for HTML.
MARKUP = "<img src=x onerror=window.injected=1>"

_LAB_ARGUMENTS = (
    "--LabApp.expose_app_in_browser=True",
    "--LanguageServerManager.autodetect=False",
    # These would reach for the internet.
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)
# This machine's RAM may be nearly full for reasons of its own.
_PREFERENCES = {"fullPercent": 100}
_LAB_SETTINGS = {
    "nbgpu:plugin": _PREFERENCES,
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}
_PREFER_INSTALLED = {"JUPYTER_PREFER_ENV_PATH": "0"}
_NOTEBOOK = "jupyterapp.shell.currentWidget"

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


def lab_server(machine, *arguments, env=None, extension=True):
    """A JupyterLab server with the extension as it was last built."""
    _install(machine)
    # JupyterLab's other extensions stay on: the page logs an error for each one that it misses.
    arguments = (*_LAB_ARGUMENTS, f"--ServerApp.jpserver_extensions=nbgpu={extension}", *arguments)
    return Server(machine, *arguments, lab=True, env={**_PREFER_INSTALLED, **(env or {})})


def lab_hub(machine):
    """The same behind a JupyterHub."""
    _install(machine)
    return Hub(machine, *_LAB_ARGUMENTS, env=_PREFER_INSTALLED)


def _install(machine):
    if not (LABEXTENSION / "dist" / "package.json").exists():
        pytest.skip("the lab extension is not built; run `npm run build` in labextension/")
    installed = machine.kernelspecs.parent / "labextensions" / "nbgpu"
    shutil.copytree(LABEXTENSION / "dist", installed, dirs_exist_ok=True)
    for plugin, settings in _LAB_SETTINGS.items():
        write_settings(machine, plugin, **settings)
    machine.add_kernelspec()


def write_settings(machine, plugin, **settings):
    """The user's settings, which a page reads when it loads."""
    path = machine.home / ".jupyter" / "lab" / "user-settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def write_notebook(machine, name, *cells, environment=None, spec=None):
    """Cells are source text or nbformat cells."""
    spec = spec or machine.add_kernelspec(environment)
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": spec, "display_name": spec}})
    notebook.cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    (machine.work / name).write_text(json.dumps(notebook))


@contextlib.contextmanager
def chromium():
    path = os.environ.get("NBGPU_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        if not path and not Path(playwright.chromium.executable_path).exists():
            pytest.skip("no Chromium was found; set NBGPU_CHROMIUM, or run `playwright install chromium`")
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])) as browser:
            yield browser


class Lab:
    """One page. `errors` collects what its console reports."""

    def __init__(self, browser, server, route="lab?reset", prepare=None, **options):
        self.server = server
        self.machine = server.machine
        self.errors = []
        self._neighbours = []
        options = {"viewport": {"width": 1280, "height": 900}, "locale": "en-US", **options}
        self.page = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options).new_page()
        self.page.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._note)
        self.panel = self.page.locator("#nbgpu-panel")
        self.current = self.panel.get_by_role("region", name="Current notebook")
        self.notebook = self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden)")
        self.dialog = self.page.locator(".jp-Dialog")
        self.toasts = self.page.locator(".jp-toast-message")
        if prepare:
            prepare(self.page)
        self.page.goto(f"{server.url}{route}{'&' if '?' in route else '?'}token={server.token}")
        self.wait_until_started()

    def wait_until_started(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => {})")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def close(self):
        with contextlib.suppress(Error):
            self.page.context.close()

    def command(self, name, **args):
        """Starts a command, and does not wait for it."""
        self.page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, args])

    def from_palette(self, label):
        self.command("apputils:activate-command-palette")
        self.page.locator(".jp-ModalCommandPalette input").fill(label)
        self.page.locator(".jp-ModalCommandPalette .lm-CommandPalette-item", has_text=label).click()

    @contextlib.contextmanager
    def preferences(self, **values):
        """Changes the extension's settings for a while, as the settings editor would."""
        upload = """async values => {
            const registry = await jupyterapp.resolveRequiredService(
                jupyterapp.pluginRegistry._plugins.get('@jupyterlab/apputils-extension:settings').provides);
            await registry.upload('nbgpu:plugin', JSON.stringify(values));
        }"""
        self.page.evaluate(upload, {**_PREFERENCES, **values})
        try:
            yield
        finally:
            self.page.evaluate(upload, _PREFERENCES)

    def record_requests(self, part, method="GET"):
        """A list that grows by the address of each such request from now on."""
        urls = []
        self.page.on("request", lambda sent: part in sent.url and sent.method == method and urls.append(sent.url))
        return urls

    def open_panel(self):
        if not self.panel.is_visible():
            self.page.locator('.lm-TabBar-tab[data-id="nbgpu-panel"]').click()
        expect(self.panel).to_be_visible()

    def close_panel(self):
        if self.panel.is_visible():
            self.page.locator('.lm-TabBar-tab[data-id="nbgpu-panel"]').click()
        expect(self.panel).to_be_hidden()

    def open(self, name, *cells, **kernel):
        """Writes a notebook and opens it. Returns its kernel's id."""
        write_notebook(self.machine, name, *cells, **kernel)
        self.page.evaluate("jupyterapp.serviceManager.kernelspecs.refreshSpecs()")
        self.show(name)
        self.wait_until_idle()
        return self.page.evaluate(f"{_NOTEBOOK}.sessionContext.session.kernel.id")

    def show(self, path):
        """Opens a notebook that exists, or brings it to the front."""
        self.command("docmanager:open", path=path)
        self.page.wait_for_function(f"path => {_NOTEBOOK}?.context?.path === path", arg=path)

    def close_notebook(self):
        """Its kernel goes on."""
        self.page.evaluate(f"{_NOTEBOOK}.context.save().then(() => {_NOTEBOOK}.dispose())")

    def rename(self, old, new):
        self.page.evaluate("([old, path]) => jupyterapp.serviceManager.contents.rename(old, path)", [old, new])

    def restart_as_jupyterlab_does(self):
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")
        self.wait_until_idle()

    def reload(self):
        self.page.reload()
        self.wait_until_started()

    def wait_until_idle(self):
        self.page.wait_for_function(f"{_NOTEBOOK}?.sessionContext?.kernelDisplayStatus === 'idle'")

    def cell(self, index):
        return self.notebook.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')

    def start(self, index):
        """Runs a cell, and does not wait for it."""
        self.page.evaluate(f"index => void ({_NOTEBOOK}.content.activeCellIndex = index)", index)
        self.command("notebook:run-cell")

    def run(self, *indices):
        """Runs cells one after another. Returns the last."""
        for index in indices:
            self.start(index)
            self.page.wait_for_function(
                f"index => {_NOTEBOOK}.content.widgets[index].model.executionCount !== null",
                arg=index,
                timeout=CELL_TIMEOUT * 1000,
            )
        return self.cell(indices[-1])

    def output(self, index):
        """Runs a cell, and gives what it shows."""
        return self.run(index).locator(".jp-OutputArea")

    def execution_counts(self):
        return self.page.evaluate(f"{_NOTEBOOK}.content.widgets.map(cell => cell.model.executionCount)")

    def active_cell(self):
        return self.page.evaluate(f"{_NOTEBOOK}.content.activeCellIndex")

    def save(self):
        """Saves the current notebook, and gives the file's JSON."""
        path = self.page.evaluate(f"{_NOTEBOOK}.context.save().then(() => {_NOTEBOOK}.context.path)")
        return json.loads((self.machine.work / path).read_text())

    def manual_for(self, finding):
        """Follows a finding's link, and gives the anchor at which the manual opens."""
        with self.page.context.expect_page() as opened:
            finding.get_by_role("link", name="About this cause").click()
        with contextlib.closing(opened.value) as manual:
            return manual.locator(":target").get_attribute("id")

    def row(self, name):
        """Another notebook's row in the panel."""
        return self.panel.locator("li[data-kernel]").filter(has_text=name)

    def card(self, index):
        return self.panel.get_by_role("group", name=f"GPU {index}", exact=True)

    def kernel(self, kernel_id):
        """The kernel as the server sees it."""
        return next((row for row in self.server.snapshot()["kernels"] if row["id"] == kernel_id), None)

    def neighbour(self, mib, device=0):
        """Another program on the card, until `tidy`."""
        self._neighbours.append(self.machine.neighbour(mib, device))
        return self._neighbours[-1]

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def dismiss_toasts(self):
        self.command("apputils:dismiss-notification")
        expect(self.toasts).to_have_count(0)

    def accessibility_faults(self):
        """What axe-core rates serious or critical in our own elements."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE.read_text())
        self.page.mouse.move(0, 0)
        result = self.page.evaluate("elements => axe.run(elements, {resultTypes: ['violations']})", OUR_ELEMENTS)
        return [
            f"{fault['id']}: {node['html'][:160]} {node['failureSummary']}"
            for fault in result["violations"]
            for node in fault["nodes"]
            if node["impact"] in ("serious", "critical")
        ]

    def tidy(self):
        """Closes every notebook and kernel and resets the cards, so that the next test can use this page."""
        while self.dialog.count():
            self.page.keyboard.press("Escape")
        self.page.evaluate(
            """async () => {
                const { shell, serviceManager: { sessions } } = jupyterapp;
                await sessions.shutdownAll();
                [...shell.widgets('main')].filter(it => it.sessionContext).forEach(widget => widget.dispose());
            }"""
        )
        wait_for(lambda: not self.server.get("api/kernels").json(), "the kernels to end")
        while self._neighbours:
            with self._neighbours.pop() as neighbour:
                neighbour.kill()
        self.machine.gpu.set_cards()
        self.machine.gpu.set_faults()
        self.dismiss_toasts()

    def _note(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location['url']})")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def first_restart_button(scope):
    return scope.get_by_role("button", name=re.compile("^Restart")).first
