"""Parking from the panel and from a Finding, with the real frameworks."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import button
from support.gpu import CONTEXT_MIB

pytestmark = pytest.mark.slow

START = "%load_ext nbgpu\nimport torch\ntable = torch.empty(300 << 20, dtype=torch.uint8, device='cuda')"
MORE = "more = torch.empty(300 << 20, dtype=torch.uint8, device='cuda'); 'made'"


def test_a_closed_notebook_and_the_current_one_are_parked_and_stay_so(lab):
    lab.machine.gpu.set_cards(1, mib=1024, reserved_mib=0)
    idle = lab.server.notebook("idle.ipynb", "torch")
    idle.ok(f"{START}\nfew = torch.tensor([1, 2, 3]).cuda()")
    idle_pid, row = idle.pid, lab.row("idle.ipynb")
    mine = lab.open("mine.ipynb", START, MORE, "table.device", environment="torch")
    finding = lab.run(0, 1).locator(".nbgpu-finding")

    expect(finding.get_by_role("button", name=re.compile(r" it\b"))).to_have_text(["Park it", "Shut it down"])
    button(finding, "Shut it down").click()
    expect(lab.dialog).to_contain_text("Shut down idle.ipynb?")
    button(lab.dialog, "Cancel").click()
    button(finding, "Park it").click()
    expect(row.get_by_role("status")).to_contain_text("Parked 300 MiB in RAM.")
    expect(row).to_contain_text("300 MiB parked")
    expect(button(finding, "Park it")).to_be_disabled()
    assert lab.machine.gpu.holders()[idle_pid] == CONTEXT_MIB
    expect(lab.output(1)).to_have_text(re.compile("'made'"))

    button(lab.current, "Park in RAM").click()
    expect(lab.current.locator(".nbgpu-state")).to_contain_text("parked")
    expect(lab.current.locator(".nbgpu-facts")).to_contain_text("Parked600 MiB")
    expect(button(lab.current, "Free cached memory")).to_be_disabled()
    look = "void jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute"
    lab.page.evaluate(f"{look}({{code: '%gpu_who --json', silent: true}})")  # as if sent just as the kernel parked
    lab.current.get_by_text("Settings").click()
    lab.current.get_by_label("Limit").fill("900MB")
    button(lab.current, "Apply").click()
    expect(lab.current.get_by_role("status")).to_contain_text("limit 900 MiB")
    assert lab.machine.gpu.holders()[lab.kernel(mine)["pid"]] == CONTEXT_MIB
    assert lab.accessibility_faults() == []

    idle.ok("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()")
    button(row, "Park idle.ipynb in RAM").click()
    expect(row.get_by_role("status")).to_contain_text("Nothing was parked, because a thread")
    assert idle.eval("few.tolist()") == [1, 2, 3]
    idle.shut_down()
    expect(lab.output(2)).to_contain_text("cuda")
    expect(lab.current).not_to_contain_text("parked")


def test_tensorflow_is_offered_a_restart_that_keeps_its_variables(lab):
    closed = lab.server.notebook("keras.ipynb", "tf2")
    closed.ok("%load_ext nbgpu\nimport tensorflow as tf\ntf.ones([100, 1 << 18]); answer = 42")
    row = lab.row("keras.ipynb")

    button(row, "Park keras.ipynb in RAM").click()
    expect(row.get_by_role("status")).to_contain_text("TensorFlow cannot give GPU memory back")
    button(row, "Restart, keep variables").click()
    button(lab.dialog, "Restart").click()

    expect(row.get_by_role("status")).to_contain_text(re.compile("Restarted: freed.*Restored", re.DOTALL))
    closed.connect()
    assert closed.eval("answer") == 42
    assert lab.machine.gpu.used_mib() == 0
