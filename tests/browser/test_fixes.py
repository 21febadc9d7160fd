"""The bar, the difference, "Insert the fix" and an estimate, on the page."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import RESTART, button

pytestmark = pytest.mark.slow

SET_UP = "%load_ext nbgpu\nimport cupy\ntable = cupy.empty(5000 << 20, 'uint8')"
AGAIN = "table = cupy.empty(5000 << 20, 'uint8')  # <b>afresh</b>\nprint('made')"


def sources(lab):
    return lab.page.evaluate("jupyterapp.shell.currentWidget.content.model.sharedModel.cells.map(it => it.source)")


def test_the_fix_is_shown_then_inserted_once_and_runs_only_when_the_user_runs_it(lab):
    lab.open("fix.ipynb", SET_UP, AGAIN, "'last'", environment="cupy")
    finding = lab.run(0, 1).locator(".nbgpu-finding")
    expect(finding.locator(".nbgpu-held-legend")).to_contain_text("4.9 GiB data: table")
    expect(finding.locator('.nbgpu-diff [data-change="+"]').first).to_have_text("+table = None")
    expect(finding).to_contain_text("same results")
    assert lab.accessibility_faults() == []
    assert lab.manual_for(finding) == "second_copy"

    button(finding, "Insert the fix").click()
    expect(lab.cell(4)).to_contain_text("'last'")
    button(finding, "Insert the fix").click()
    before, failed, freeing, work, last = sources(lab)
    assert (before, failed, work, last) == (SET_UP, AGAIN, AGAIN, "'last'")
    assert freeing.startswith("table = None\n%gpu_free")
    assert lab.execution_counts() == [1, 2, None, None, None]
    expect(lab.run(2, 3).locator(".jp-OutputArea")).to_have_text("made")

    button(finding, RESTART).click()
    expect(button(finding, "Insert the fix")).to_be_disabled()


def test_the_panel_has_the_bar_of_the_last_idle_moment_and_a_part_lists_its_variables(lab):
    tables = "\n".join(f"table{number} = cupy.empty({number}00 << 20, 'uint8')" for number in range(1, 6))
    wait = "import os, time\ndel table5\nwhile not os.path.exists('go on'): time.sleep(0.05)"
    lab.open("bar.ipynb", f"%load_ext nbgpu\nimport cupy\n{tables}", wait, environment="cupy")
    lab.run(0)
    bar = lab.current.get_by_role("group", name="What holds its memory")
    expect(bar.get_by_role("button")).to_have_text(["data1.5 GiB", "context and other libraries110 MiB"])
    expect(bar).to_contain_text("when last idle")

    bar.locator('.nbgpu-held-bar [data-category="data"]').click()
    listed = bar.locator(".nbgpu-names .nbgpu-line")
    expect(listed).to_have_text([f"table{number}{number}00 MiB" for number in range(5, 0, -1)])
    assert lab.accessibility_faults() == []

    lab.start(1)
    expect(bar).to_contain_text(re.compile(r"when idle, \d+ s ago"))
    expect(listed).to_have_count(5)
    (lab.machine.work / "go on").touch()
    expect(listed).to_have_count(4)
    expect(bar).to_contain_text("cache500 MiB")
    assert lab.execution_counts() == [1, 2]

    lab.restart_as_jupyterlab_does()
    expect(bar).to_have_count(0)


def test_a_fix_and_an_estimate_take_each_themes_colours(lab):
    make = "table = torch.empty(5000 << 20, dtype=torch.uint8, device='cuda')"
    fit = "%%gpu_fit\ntable.clone()"
    lab.open("looks.ipynb", f"%load_ext nbgpu\n%xmode Minimal\nimport torch\n{make}", fit, make, environment="torch")
    estimate, finding = lab.run(0, 1).locator(".nbgpu-estimate"), lab.run(2).locator(".nbgpu-finding")
    expect(estimate).to_contain_text("It does not fit")
    expect(button(finding, "Insert the fix")).to_be_visible()

    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        lab.set_theme(theme)
        for name in ("color", "background-color", "border-left-color"):
            expect(estimate).to_have_css(
                name, finding.evaluate("(it, name) => getComputedStyle(it).getPropertyValue(name)", name)
            )
        assert lab.accessibility_faults() == [], theme
