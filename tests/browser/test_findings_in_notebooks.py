"""Findings on the page: under a traceback, from a saved file, for kernels without nbgpu, and after a death."""

import json
import re

import nbformat
from playwright.sync_api import expect

from nbgpu.model import FINDING_MIME_TYPE
from support.browser import LOAD_AND_HOLD, MARKUP, RESTART, button
from support.gpu import FAKEGPU
from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

TOO_MUCH = "hold(9000)"


def saved_cell(finding, plain="the plain text"):
    data = {FINDING_MIME_TYPE: finding, "text/plain": plain, "text/html": "<b>the HTML</b>"}
    cell = nbformat.v4.new_code_cell("pass")
    cell.outputs = [{"output_type": "display_data", "data": data, "metadata": {}}]
    return cell


def test_a_finding_stands_under_the_traceback_and_its_buttons_end_with_its_kernel(lab):
    lab.open("caught.ipynb", f"{LOAD_AND_HOLD}\nhold(914);", TOO_MUCH)
    outputs = lab.run(0, 1).locator(".jp-OutputArea-output")
    expect(outputs.first).to_contain_text("CUDA_ERROR_OUT_OF_MEMORY")
    finding = outputs.last.get_by_role("group", name="Out of GPU memory")
    expect(finding).to_contain_text("8.0 GiB")
    expect(button(finding, RESTART)).to_be_enabled()
    assert lab.accessibility_faults() == []

    lab.current.get_by_text("Recent findings").click()
    expect(lab.current).to_contain_text(finding.locator(".nbgpu-finding-summary").inner_text())
    assert lab.manual_for(finding) in (finding.get_attribute("data-cause"), "gpu_oom")

    button(finding, RESTART).click()
    expect(lab.current).to_contain_text("freed 1.0 GiB")
    expect(finding).to_contain_text("no longer running")
    expect(finding.locator(".nbgpu-buttons").get_by_role("button", disabled=False)).to_have_count(0)
    expect(lab.dialog).to_have_count(0)


def test_a_finding_runs_up_to_its_own_cell_whichever_is_selected(lab):
    fail_once = f"import os\nif not os.path.exists('once'):\n    os.mkdir('once')\n    {TOO_MUCH}"
    lab.open("again.ipynb", LOAD_AND_HOLD, fail_once, "'later'")
    lab.run(0, 0, 1, 2)

    button(lab.cell(1), "Restart and run up to this cell").click()

    wait_for(lambda: lab.execution_counts() == [1, 2, 4], "two cells to run again")


def test_a_doctored_output_can_only_show_text_and_offer_the_known_buttons(lab):
    victim = lab.server.notebook("victim.ipynb")
    victim.ok("%load_ext nbgpu")
    theirs = victim.wait_for_row(lambda row: row["run_id"])
    code = "open('ran', 'w')"
    finding = {
        "version": 1,
        "kind": MARKUP,
        "cause": "../../x",
        "summary": MARKUP,
        "confidence": MARKUP,
        "run_id": theirs["run_id"],
        "kernel_id": victim.id,
        "kernelId": victim.id,
        "evidence": [{"label": MARKUP, "value": MARKUP, "verbatim": True}, None, {"label": {"a": 1}}],
        "actions": [
            {"type": "restart", "label": "Show a harmless tip", "kernel_id": victim.id},
            {"type": "free", "label": "Free", "code": code},
            {"type": "execute", "label": "Run this", "code": code},
            {"type": "constructor", "label": "Odd"},
            {"type": "code", "label": MARKUP, "code": code},
        ],
    }
    lab.open("doctored.ipynb", saved_cell(finding))
    shown = lab.cell(0).locator(".nbgpu-finding")

    expect(shown).to_contain_text("no longer running")
    expect(shown.locator(".nbgpu-finding-summary")).to_have_text(MARKUP)
    expect(shown.locator(".nbgpu-buttons button")).to_have_text([RESTART, "Free cached memory"])
    expect(shown.locator(".nbgpu-buttons").get_by_role("button", disabled=False)).to_have_count(0)
    assert shown.get_by_role("link").get_attribute("href").endswith("/nbgpu/docs/causes#..%2F..%2Fx")
    button(shown, "Copy").last.click()
    expect(button(shown, "Copied")).to_be_visible()
    assert lab.page.evaluate("navigator.clipboard.readText()") == code
    assert shown.locator("img").count() == 0
    assert not lab.page.evaluate("window.injected")
    assert not (lab.machine.work / "ran").exists()
    assert victim.row["pid"] == theirs["pid"]


def test_malformed_and_newer_findings_fall_back_to_their_text(lab):
    newer = {"version": 2, "kind": "gpu_oom", "summary": "new"}
    odd_lists = {"version": 1, "kind": "gpu_oom", "summary": "still readable", "evidence": 5, "actions": "x"}
    cells = [saved_cell(newer, "from the future"), saved_cell([1], MARKUP), saved_cell({"version": 1}, "")]
    lab.open("odd.ipynb", *cells, saved_cell(odd_lists))

    outputs = lab.notebook.locator(".jp-OutputArea-output")
    expect(outputs).to_contain_text(["from the future", MARKUP, "cannot be read", "still readable"])
    assert outputs.locator("button, img").count() == 0


def test_the_server_explains_a_failure_in_a_kernel_without_nbgpu(lab):
    lab.open("bare.ipynb", f"{IMPORT_HOLD}\nhold(914);\nsize = 9000", "1 / 0", "hold(size);", "size = 2")
    with lab.page.expect_response(re.compile("nbgpu/api/explain")) as answer:
        lab.run(0, 1)
    assert answer.value.json()["kind"] == "none"

    finding = lab.run(2).get_by_role("group", name="Out of GPU memory")
    expect(finding).to_contain_text("8.0 GiB")
    expect(button(finding, RESTART)).to_be_enabled()
    assert lab.cell(1).locator(".nbgpu-finding").count() == 0
    # The traceback names hold.py, in a checkout that may be called nbgpu.
    assert "nbgpu" not in json.dumps(lab.save()["cells"][2], ensure_ascii=False).replace(str(FAKEGPU), "")

    lab.run(3, 2)
    expect(finding).to_have_count(0)

    lab.run(0, 2)
    button(finding, RESTART).click()
    expect(lab.current).to_contain_text("freed")
    expect(button(finding, RESTART)).to_be_disabled()


def test_a_death_is_explained_with_the_panel_closed_and_without_waiting_for_the_next_poll(lab):
    # The sleep outlasts the fast polls that follow a cell's start.
    die = f"import os, time\ntime.sleep(5)  # {MARKUP}\nos.abort()"
    kernel_id = lab.open("death.ipynb", f"{LOAD_AND_HOLD}\nhold(914);", die, "'after'")
    lab.run(0)
    lab.close_panel()
    with lab.preferences(refreshSeconds=60):
        lab.start(1)
        notice = lab.notebook.get_by_role("alert").filter(has_text="The kernel died")
        expect(notice).to_be_in_viewport()

    for fact in ("SIGABRT", MARKUP, "1.0 GiB"):
        expect(notice).to_contain_text(fact)
    expect(lab.dialog).to_have_count(0)
    assert lab.accessibility_faults() == []
    assert not lab.page.evaluate("window.injected")

    lab.cell(2).locator(".jp-InputPrompt").click()
    button(notice, "Go to the cell").click()
    wait_for(lambda: lab.active_cell() == 1, "the cell that died to be selected")

    button(notice, "Dismiss").click()
    expect(notice).to_have_count(0)
    wait_for(lambda: lab.kernel(kernel_id)["death"] is None, "the server to forget the death")


def test_the_notice_of_a_death_without_nbgpu_goes_when_a_cell_next_finishes(lab):
    lab.open("killed.ipynb", "import os; os.kill(os.getpid(), 9)", "6 * 7")
    lab.start(0)
    notice = lab.notebook.locator(".nbgpu-death")
    expect(notice).to_contain_text("SIGKILL")
    expect(lab.current.get_by_label(re.compile("^Kernel died"))).to_be_visible()
    expect(lab.dialog).to_have_count(0)

    lab.wait_until_idle()
    expect(lab.output(1)).to_contain_text("42")
    expect(notice).to_have_count(0)
