"""What needs JupyterLab in a real browser, and what the browser must download."""

import random
import time
from statistics import median

import psutil

from benchmarks.measures.contenders import open_notebook, peer_folder, start_server
from benchmarks.measures.sampling import shares_of_a_core
from benchmarks.measures.server import SETTLING_SECONDS, added_cpu
from benchmarks.measures.table import Row
from nbgpu.units import MIB, format_bytes
from support.browser import LABEXTENSION, LOAD_AND_HOLD, Lab, button, chromium, expect, lab_server
from support.environments import Unavailable

NOTEBOOK = "work.ipynb"
#: Each allocation changes the figure in the panel, which has one decimal of a GiB.
STEP_MIB = 300
WHEN_SHOWN = "text => document.getElementById('nbgpu-panel').textContent.includes(text) && Date.now() / 1000"
WHEN_EXPLAINED = "document.querySelector('.nbgpu-death')?.textContent.includes('SIGKILL') && Date.now() / 1000"
#: The page polls faster for this long after a cell starts. Deaths should fall both inside and outside that time.
HURRY_SECONDS = 4


def _open_tab(browser, server, tool, number=0):
    """A tab that shows a notebook, and the tool's view of GPU memory."""
    lab = Lab(browser, server, f"lab/workspaces/tab{number}?reset")
    lab.open(NOTEBOOK, "pass")
    if tool == "nbgpu":
        lab.open_panel()
        expect(lab.card(0)).to_be_visible()
        return lab
    expect(lab.page.locator('[data-id="nbgpu-panel"]')).to_have_count(0)
    if tool == "nvdashboard":
        lab.page.locator('.lm-TabBar-tab[data-id="gpu-dashboard"]').click()
        with lab.page.expect_websocket(lambda socket: "nvdashboard" in socket.url) as opened:
            lab.page.locator(".gpu-dashboard-button", has_text="GPU Memory").click()
        opened.value.wait_for_event("framereceived")
    return lab


def _lab_with_notebook(machine, tool):
    server = start_server(machine, tool, lab=True)
    return server, open_notebook(server, tool, NOTEBOOK)


def open_panel(machine, effort):
    """Server CPU added by the open panel, beside nvdashboard's memory chart, with 1 and 5 tabs."""
    servers = {tool: _lab_with_notebook(machine, tool)[0] for tool in ("bare", "nbgpu", "nvdashboard")}
    pids = {tool: [server.process.pid] for tool, server in servers.items()}
    with chromium() as browser:
        opened = 0
        for tabs in (1, 2 if effort.quick else 5):
            for number in range(opened, tabs):
                for tool, server in servers.items():
                    page = _open_tab(browser, server, tool, number).page
            opened = tabs

            def wait(seconds, page=page):
                page.wait_for_timeout(seconds * 1000)  # Playwright takes in the pages' events only while it waits

            wait(SETTLING_SECONDS)
            # JupyterLab's own polls come every 10 s, so a window of another length would hold an uneven share.
            shares = shares_of_a_core(pids, effort.amount(10), effort.repeats(3), wait)
            label = f"Server CPU added by the open panel, {tabs} tab{'s' * (tabs > 1)}"
            yield added_cpu(label, shares, "nvdashboard", 0.4, "at most 40%")


def allocation_to_panel(machine, effort):
    """From an allocation in a kernel to its figure in the panel."""
    server, kernel = _lab_with_notebook(machine, "nbgpu")
    pauses = random.Random(0)
    delays = []
    with chromium() as browser:
        page = _open_tab(browser, server, "nbgpu").page
        for _ in range(effort.repeats(15)):
            time.sleep(pauses.random())  # so that allocations fall anywhere between two polls
            allocated = float(kernel.ok(f"hold({STEP_MIB}); __import__('time').time()").value)
            held = format_bytes(server.machine.gpu.used_mib() * MIB)
            delays.append(page.wait_for_function(WHEN_SHOWN, arg=held, polling=10).json_value() - allocated)
    yield _delay_row("Allocation to panel", delays, 1.5)


def death_to_notice(machine, effort):
    """From the death of a busy kernel to the verdict in its notebook, with the panel closed."""
    repeats, pauses, delays = effort.repeats(9), random.Random(0), []
    server = lab_server(machine, f"--KernelRestarter.restart_limit={repeats + 1}")
    with chromium() as browser:
        lab = Lab(browser, server)
        kernel_id = lab.open(NOTEBOOK, f"{LOAD_AND_HOLD}\nhold({STEP_MIB});", "__import__('time').sleep(600)")
        lab.close_panel()
        notice = lab.notebook.locator(".nbgpu-death")
        for _ in range(repeats):
            lab.run(0)
            process = psutil.Process(lab.kernel(kernel_id)["pid"])
            lab.start(1)
            lab.page.wait_for_timeout(pauses.uniform(0.5, 2 * HURRY_SECONDS) * 1000)
            killed = time.time()
            process.kill()
            delays.append(lab.page.wait_for_function(WHEN_EXPLAINED, polling=10).json_value() - killed)
            button(notice, "Dismiss").click()
            expect(notice).to_have_count(0)
            lab.wait_until_idle()
    yield _delay_row("A kernel's death to its verdict in the notebook", delays, 2)


def _delay_row(label, delays, most):
    figure = f"median {median(delays):.2f} s, worst of {len(delays)} {max(delays):.2f} s"
    return Row(label, figure, "", f"within {most} s", max(delays) <= most)


def bundle_size(machine, effort):
    """The size of the JavaScript, uncompressed."""
    ours = _kilobytes(LABEXTENSION / "dist")
    if not ours:
        raise Unavailable("the lab extension is not built")
    peers = {name: _kilobytes(peer_folder(name) / "share/jupyter") for name in ("resource-usage", "nvdashboard")}
    beside = "; ".join(f"{name} {size:.0f} kB" for name, size in peers.items())
    yield Row("JavaScript", f"{ours:.0f} kB", beside, "at most 120 kB", ours <= 120)


def _kilobytes(folder):
    return sum(path.stat().st_size for path in folder.glob("**/static/*.js")) / 1000
