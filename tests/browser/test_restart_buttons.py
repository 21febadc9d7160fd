"""Restarting from the panel: when it asks, what it ends, what it reports, and the state that it leaves."""

import re
import sys

import psutil
import pytest
from playwright.sync_api import expect

from support.browser import LOAD_AND_HOLD, MARKUP, RESTART, button, first_restart_button, write_notebook
from support.gpu import CONTEXT_MIB, FAKEGPU
from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

START_DETACHED_JOB = f"""
import subprocess
job = subprocess.Popen({[sys.executable, str(FAKEGPU / "hold.py"), "1938"]}, start_new_session=True, stdout=-1)
job.stdout.readline()
"""


def test_one_click_frees_the_card_and_spares_a_neighbour(lab):
    neighbour = lab.neighbour(500)
    lab.open("one click.ipynb", f"{LOAD_AND_HOLD}\nweights = hold(2962)", "'weights' in globals()")
    lab.run(0)
    expect(lab.current).to_contain_text("3.0 GiB held on GPU 0")
    restart = first_restart_button(lab.current)
    expect(restart).to_have_text(RESTART)
    posts = lab.record_requests("/restart", "POST")

    restart.dblclick()

    expect(lab.current.get_by_role("status")).to_have_text("Restarted: freed 3.0 GiB.")
    expect(lab.toasts.filter(has_text="freed 3.0 GiB")).to_have_count(1)
    assert lab.machine.gpu.holders() == {neighbour.pid: 500 + CONTEXT_MIB}
    assert ["/nbgpu/api/" in url for url in posts] == [True]
    expect(lab.dialog).to_have_count(0)
    expect(lab.output(1)).to_contain_text("False")
    assert lab.execution_counts()[1] == 1


def test_asks_before_stopping_a_stuck_cell_and_leaves_no_cell_running(lab):
    stuck = "import ctypes; hold(914); ctypes.PyDLL(None).sleep(3600)"
    kernel_id = lab.open("stuck.ipynb", LOAD_AND_HOLD, stuck, "'queued'", "6 * 7")
    lab.run(0)
    lab.start(1)
    lab.start(2)
    expect(lab.current).to_contain_text("1.0 GiB held on GPU 0")  # while the kernel holds the GIL
    expect(lab.current).to_contain_text("busy")
    expect(button(lab.current, "Restart, keep variables")).to_be_disabled()
    pid = lab.kernel(kernel_id)["pid"]

    button(lab.current, RESTART).click()
    expect(lab.dialog).to_contain_text("A cell is running")
    assert lab.accessibility_faults() == []
    button(lab.dialog, "Cancel").click()
    expect(button(lab.current, RESTART)).to_be_enabled()
    assert pid in lab.machine.gpu.holders()

    button(lab.current, RESTART).click()
    button(lab.dialog, "Restart").click()
    expect(lab.current).to_contain_text("freed 1.0 GiB")
    lab.wait_until_idle()
    expect(lab.notebook.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
    expect(lab.output(3)).to_contain_text("42")
    assert lab.execution_counts()[1:] == [None, None, 1]
    expect(lab.dialog).to_have_count(0)
    expect(lab.page.locator(".nbgpu-death")).to_have_count(0)


def test_a_detached_job_is_ended_only_with_consent(lab):
    lab.open("detached.ipynb", START_DETACHED_JOB)
    lab.run(0)
    (pid,) = lab.machine.gpu.holders()
    job = psutil.Process(pid)
    lab.machine.cleanup.callback(lambda: job.is_running() and job.kill())

    button(lab.current, RESTART).click()
    expect(lab.dialog).to_contain_text(f"(pid {pid}): 2.0 GiB")
    button(lab.dialog, "Restart only").click()
    expect(lab.current).to_contain_text(f"(pid {pid}) still holds 2.0 GiB")
    assert pid in lab.machine.gpu.holders()

    button(lab.current, RESTART).click()
    button(lab.dialog, "Restart and end the job").click()
    expect(lab.current).to_contain_text("freed 2.0 GiB")
    assert lab.machine.gpu.holders() == {}


def test_another_notebook_can_be_restarted_opened_and_shut_down(lab):
    name = f"Restart {MARKUP}.ipynb"
    write_notebook(lab.machine, name, "1")
    other = lab.server.notebook(name)
    other.ok(f"{IMPORT_HOLD}; hold(1938)")
    lab.open("mine.ipynb", "1")
    row = lab.row(name)
    expect(row).to_contain_text("2.0 GiB")
    expect(row).to_contain_text("idle")

    first_restart_button(row).click()
    expect(lab.dialog).to_contain_text(f"Restart {name}?")
    assert lab.machine.gpu.used_mib() == 2048
    button(lab.dialog, "Restart").click()
    expect(row).to_contain_text("freed 2.0 GiB")
    expect(lab.toasts.filter(has_text=name)).to_have_count(1)
    assert lab.machine.gpu.used_mib() == 0
    assert not lab.page.evaluate("window.injected")

    button(row, f"Open {name}").click()
    expect(lab.current).to_contain_text(name)

    button(lab.row("mine.ipynb"), "Shut down mine.ipynb").click()
    button(lab.dialog, "Shut down").click()
    expect(lab.row("mine.ipynb")).to_have_count(0)
    assert [kernel["id"] for kernel in lab.server.get("api/kernels").json()] == [other.id]


def test_restart_and_run_up_to_this_cell(lab):
    lab.open("run to.ipynb", "x = 20", "x + 22", "'not this one'")
    lab.run(2, 0, 1)

    button(lab.current, "Restart and run up to this cell").click()

    wait_for(lambda: lab.execution_counts() == [1, 2, 1], "the first two cells to run again")
    expect(lab.cell(1)).to_contain_text("42")


def test_keeping_variables_brings_them_back_on_a_free_card(lab):
    make = f"{IMPORT_HOLD}\nimport numpy\ndata = numpy.arange(1000)\nhold(914);"
    lab.open("keep.ipynb", make, "int(data.sum())")  # nbgpu is not loaded yet
    lab.run(0)
    lab.current.locator("[role=status]").evaluate(
        """status => {
            window.steps = [];
            const options = {childList: true, characterData: true, subtree: true};
            new MutationObserver(() => steps.push(status.textContent)).observe(status, options);
        }"""
    )

    button(lab.current, "Restart, keep variables").click()

    expect(lab.current.get_by_role("status")).to_contain_text("freed 1.0 GiB")
    expect(lab.current.get_by_role("status")).to_contain_text(re.compile(r"Kept \d.*\sRestored \d"))
    steps = lab.page.evaluate("steps")
    assert steps.index("Saving variables…") < steps.index("Restarting…") < steps.index("Bringing variables back…")
    assert lab.machine.gpu.used_mib() == 0
    expect(lab.output(1)).to_contain_text("499500")
    assert lab.execution_counts()[1] == 1


def test_nothing_is_restarted_unasked_when_an_array_cannot_be_kept(lab):
    make = "%load_ext nbgpu\nimport numpy, threading\nplain = 7\nlocks = numpy.array([threading.Lock()])"
    kernel_id = lab.open("cannot keep.ipynb", make, "plain, 'locks' in globals()")
    lab.run(0)
    pid = lab.kernel(kernel_id)["pid"]

    button(lab.current, "Restart, keep variables").click()
    expect(lab.dialog).to_contain_text("locks (a lock)")
    expect(lab.dialog).not_to_contain_text("--force")
    button(lab.dialog, "Cancel").click()
    expect(button(lab.current, "Restart, keep variables")).to_be_enabled()
    assert psutil.pid_exists(pid)

    button(lab.current, "Restart, keep variables").click()
    button(lab.dialog, "Keep what can be kept, and restart").click()
    expect(lab.current.get_by_role("status")).to_contain_text("Restarted")
    expect(lab.output(1)).to_contain_text("(7, False)")
    expect(lab.cell(1)).not_to_contain_text("%gpu_restore")
    expect(lab.current.get_by_role("status")).to_contain_text("Left behind when saving: locks")
    assert lab.accessibility_faults() == []
    button(lab.current, "Dismiss").click()
    expect(lab.current.get_by_role("status")).to_have_text("")


#: Holds up a save until the test makes a file.
GATE = """
import os, time
class Slow:
    def __reduce__(self):
        open("at saving", "w").close()
        while not os.path.exists("open saving"): time.sleep(0.05)
        return list, ()
slow, total = Slow(), 1
"""


def test_a_cell_run_while_saving_or_restarting_is_not_lost(lab):
    kernel_id = lab.open("impatient.ipynb", f"%load_ext nbgpu{GATE}", "total += 10", "total += 100; total")
    lab.run(0)
    status, held = lab.current.get_by_role("status"), []

    button(lab.current, "Restart, keep variables").click()
    wait_for((lab.machine.work / "at saving").exists, "the save to begin")
    lab.start(1)
    expect(lab.cell(1).locator(".jp-InputPrompt")).to_contain_text("*")
    (lab.machine.work / "open saving").touch()
    wait_for(lambda: lab.execution_counts()[1] and lab.kernel(kernel_id)["cell"] is None, "the cell to end")
    lab.wait_until_idle()
    expect(status).to_contain_text("Not restarted. A cell was run while saving")
    expect(button(status, "Dismiss")).to_be_visible()

    address = "**/nbgpu/api/**/restart*"
    lab.page.route(address, lambda route: held.append(route) if route.request.method == "POST" else route.continue_())
    button(lab.current, "Restart, keep variables").click()
    expect(status).to_have_text("Restarting…")
    lab.start(2)
    expect(lab.cell(2).locator(".jp-InputPrompt")).to_contain_text("*")
    wait_for(lambda: lab.page.title() and held, "the request to restart")
    held[0].continue_()
    lab.page.unroute(address)
    expect(lab.cell(2).locator(".jp-OutputArea")).to_contain_text("111")
    expect(status).to_contain_text(re.compile(r"Restarted.*Restored \d", re.DOTALL))


@pytest.mark.slow
def test_keeping_variables_puts_back_on_the_card_what_fits(lab):
    make = "%load_ext nbgpu\nimport torch\nmodel = torch.nn.Linear(2, 2).cuda()"
    table = "table = torch.empty(200 << 20, dtype=torch.uint8, device='cuda')"
    step = "model(torch.ones(2).cuda()).device"
    lab.open("model.ipynb", make, step, table, "table.device", environment="torch")
    lab.run(0)
    status = lab.current.get_by_role("status")
    button(lab.current, "Restart, keep variables").click()
    expect(status).to_contain_text("Back on the GPU: model.")
    expect(lab.output(1)).to_contain_text("cuda")

    lab.run(2)
    lab.machine.gpu.set_cards(1, mib=CONTEXT_MIB + 150, reserved_mib=0)
    button(lab.current, "Restart, keep variables").click()
    expect(lab.toasts.filter(has_text="not everything is back")).to_have_count(1)
    expect(lab.output(3)).to_contain_text("cpu")
    expect(status).to_contain_text("once it can, run: %gpu_restore --gpu table")


@pytest.mark.parametrize(("name", "module"), [("no nbgpu", "None"), ("only a namesake", "type(sys)('nbgpu')")])
def test_a_kernel_that_cannot_load_nbgpu_is_not_restarted_for_keeping(lab, name, module):
    kernel_id = lab.open(f"{name}.ipynb", f"import sys; sys.modules['nbgpu'] = {module}")
    lab.run(0)
    pid = lab.kernel(kernel_id)["pid"]

    button(lab.current, "Restart, keep variables").click()

    expect(lab.current.get_by_role("status")).to_contain_text("nbgpu could not be loaded in this kernel")
    assert psutil.pid_exists(pid)


def test_the_restart_magic_is_reported_as_no_death(lab):
    lab.open("magic.ipynb", f"{LOAD_AND_HOLD}\nhold(914);", "%gpu_restart", "6 * 7")
    lab.run(0)

    lab.start(1)

    expect(lab.current.get_by_role("status")).to_have_text(re.compile("freed 1.0 GiB"))
    expect(lab.dialog).to_have_count(0)
    expect(lab.page.locator(".nbgpu-death")).to_have_count(0)
    lab.wait_until_idle()
    expect(lab.output(2)).to_contain_text("42")
