"""The panel through consoles, renames, late settings and redraws."""

import re

from playwright.sync_api import expect

from support.browser import LOAD_AND_HOLD, RESTART, button
from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

FRONT = "jupyterapp.shell.currentWidget"


def test_a_console_is_a_kernel_and_a_hidden_notebook_is_not_restarted_unasked(lab):
    hidden = lab.open("hidden.ipynb", f"{IMPORT_HOLD}; hold(914);")
    lab.run(0)
    pid = lab.kernel(hidden)["pid"]
    lab.command("console:create", kernelPreference={"name": lab.machine.add_kernelspec()})
    expect(lab.current).to_contain_text("Console 1")
    lab.wait_until_idle()
    lab.page.evaluate(f"code => {FRONT}.console.inject(code)", f"{IMPORT_HOLD}; hold(402);")
    expect(lab.page.locator(".nbgpu-status")).to_have_text("GPU: 512 MiB")
    button(lab.current, RESTART).click()
    expect(lab.current.get_by_role("status")).to_have_text("Restarted: freed 512 MiB.")

    lab.command("console:create", kernelPreference={"id": hidden})
    expect(lab.current).to_contain_text("hidden.ipynb")
    button(lab.current, RESTART).click()
    expect(lab.dialog).to_contain_text("Restart hidden.ipynb?")
    button(lab.dialog, "Cancel").click()
    assert lab.machine.gpu.holders() == {pid: 1024}


def test_namesakes_are_told_apart_and_followed_when_renamed(lab):
    for folder in ("one", "two"):
        (lab.machine.work / folder).mkdir()
    first = lab.open("one/same.ipynb", "1")
    lab.close_notebook()
    second = lab.open("two/same.ipynb", "import os; os.path.basename(os.getcwd())")
    expect(lab.current).to_contain_text("two/same.ipynb")

    lab.rename("two", "three")
    lab.rename("one", "four")
    expect(lab.row("four/same.ipynb")).to_be_visible()
    expect(lab.current).to_contain_text("three/same.ipynb")
    button(lab.current, RESTART).click()
    expect(lab.current.get_by_role("status")).to_contain_text("Restarted")
    expect(lab.output(0)).to_contain_text("'three'")
    lab.close_notebook()

    lab.rename("four/same.ipynb", "four/other.ipynb")
    button(lab.panel, "Open other.ipynb").click()
    expect(lab.current).to_have_attribute("data-kernel", first)

    (lab.machine.work / "three" / "same.ipynb").unlink()
    button(lab.panel, "Open same.ipynb").click()
    expect(lab.toasts.filter(has_text="same.ipynb has been moved or deleted")).to_have_count(1)
    expect(lab.current).to_have_attribute("data-kernel", second)
    lab.errors[:] = [error for error in lab.errors if "404" not in error]


def test_what_is_in_force_stands_apart_from_what_waits_for_a_restart(lab):
    lab.open("late.ipynb", f"{LOAD_AND_HOLD}\nhold(914); hold(10, device=1);")
    lab.run(0)
    headline, summary = lab.current.locator(".nbgpu-headline"), lab.current.locator("summary", has_text="Settings")
    expect(headline).to_contain_text("held on GPU 0, GPU 1")
    assert lab.panel.bounding_box()["width"] <= 251
    assert headline.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight")

    summary.click()
    lab.current.get_by_role("combobox", name="Device").select_option("1")
    button(lab.current, "Apply").press("Enter")
    expect(lab.current).to_contain_text("After a restart: GPU 1")
    expect(summary).not_to_contain_text("GPU 1")
    expect(button(lab.current, "Apply")).to_be_focused()

    lab.restart_as_jupyterlab_does()
    expect(summary).to_contain_text("GPU 1")
    expect(lab.current.get_by_role("combobox", name="Device")).to_have_value("1")
    expect(lab.current).not_to_contain_text("After a restart")
    expect(lab.current.get_by_role("status")).to_have_text("")


def test_each_short_cell_can_be_hit_on_the_timeline_and_the_focus_stays(lab):
    lab.open("short.ipynb", LOAD_AND_HOLD, *(f"hold({mib});" for mib in range(10, 16)))
    lab.run(0)
    lab.command("notebook:run-all-cells")
    timeline = lab.current.get_by_role("group", name="Timeline")
    expect(timeline.get_by_role("button", name=re.compile(r"hold\(15"))).to_be_visible()

    for index in range(1, 7):
        timeline.get_by_role("button", name=re.compile(rf"hold\({9 + index}")).click()
        wait_for(lambda index=index: lab.active_cell() == index, "the jump to that cell")

    button(lab.current, "Free cached memory").press("Enter")
    expect(lab.current.locator(".nbgpu-work.nbgpu-mod-done")).not_to_be_empty()
    expect(button(lab.current, "Free cached memory")).to_be_focused()
    lab.current.locator(".nbgpu-cells button").first.focus()
    assert lab.server.post(f"nbgpu/api/kernels/{lab.current.get_attribute('data-kernel')}/restart").ok
    expect(lab.current.locator(".nbgpu-cells")).to_have_count(0)
    expect(lab.panel).to_be_focused()
