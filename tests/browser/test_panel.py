"""What the panel, the badges and the status bar show, and how often the page asks."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from support.browser import LOAD_AND_HOLD, MARKUP, RESTART, button, first_restart_button
from support.crowd import LONG_NAMES, start_crowd
from support.gpu import CARD_MIB
from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

THEMES = ("JupyterLab Dark", "JupyterLab Dark High Contrast", "JupyterLab Light")
SNAPSHOT = "nbgpu/api/snapshot"


def test_each_card_is_split_by_who_holds_it(lab):
    neighbour = lab.neighbour(1426)
    name = f"{MARKUP}.ipynb"
    lab.server.notebook(name).ok(f"{IMPORT_HOLD}; hold(1938); hold(402, device=1)")
    lab.open("mine.ipynb", f"{LOAD_AND_HOLD}\nhold(914);")
    lab.run(0)

    holders = ["mine.ipynb1.0 GiB", f"{name}2.0 GiB", re.compile(rf"\(pid {neighbour.pid}\)1.5 GiB")]
    expect(lab.card(0).get_by_role("listitem")).to_have_text(holders)
    expect(lab.card(1).get_by_role("listitem")).to_have_text([f"{name}512 MiB"])
    bar = lab.card(0).get_by_role("img", name="GPU 0: 4.5 GiB of 8.0 GiB used")
    shares = [piece.bounding_box()["width"] / bar.bounding_box()["width"] for piece in bar.locator("span").all()]
    assert shares == pytest.approx([mib / CARD_MIB for mib in (1024, 2048, 1536)], abs=0.01)
    expect(lab.card(0)).to_contain_text(re.compile(r"\d+% load · \d+ °C · \d+ W"))
    expect(lab.row(name)).to_contain_text(re.compile("2.5 GiB.*idle.*GPU 0, GPU 1"))
    process = lab.panel.locator(f'[data-pid="{neighbour.pid}"]')
    expect(process).to_contain_text("1.5 GiB")
    assert process.get_by_role("button").count() == 0
    for memory in ("RAM", "/dev/shm"):
        meter = lab.panel.get_by_role("group", name=memory, exact=True)
        expect(meter.get_by_role("img")).to_have_accessible_name(re.compile(r"\d.* of \d.* used"))
    assert not lab.page.evaluate("window.injected")


def test_a_cell_that_was_run_without_its_id_still_gets_its_badge(lab):
    """As when the server runs the cells: the page learns only the execution count."""
    lab.open("unnamed.ipynb", LOAD_AND_HOLD, "stale = 1", "kept = hold(914)")
    lab.run(0)
    lab.page.evaluate(
        """async () => {
            const { content, sessionContext } = jupyterapp.shell.currentWidget;
            const reply = await sessionContext.session.kernel.requestExecute({ code: 'kept = hold(914)' }).done;
            content.widgets.slice(1).forEach(cell => (cell.model.executionCount = reply.content.execution_count));
        }"""
    )
    expect(lab.cell(2).locator(".nbgpu-badge")).to_contain_text("GPU +1.0 GiB")
    assert lab.cell(1).locator(".nbgpu-badge").count() == 0


def test_badges_and_the_timeline_say_which_cell_did_it(lab):
    spike = "import time; spike = hold(2048); time.sleep(1.5); free(spike)"
    cells = (LOAD_AND_HOLD, "if 'kept' not in globals(): kept = hold(914)", spike, "x = 1", "leak = hold(100)")
    lab.open("cells.ipynb", *cells)
    expect(lab.current.get_by_role("group", name="Timeline")).to_be_visible()
    place = button(lab.current, RESTART).bounding_box()
    lab.run(0, 1, 2, 3)
    saved = lab.save()

    expect(lab.cell(1).locator(".nbgpu-badge")).to_contain_text("GPU +1.0 GiB")
    expect(lab.cell(2).locator(".nbgpu-badge")).to_have_text("GPU peak 3.0 GiB")
    assert lab.cell(3).locator(".nbgpu-badge").count() == 0
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty")
    assert lab.save() == saved
    assert "GiB" not in json.dumps(saved["cells"][1:])

    timeline = lab.current.get_by_role("group", name="Timeline")
    expect(timeline).to_contain_text("peak 3.0 GiB")
    timeline.get_by_role("button", name=re.compile(r"^Cell \[3\]")).click()
    wait_for(lambda: lab.active_cell() == 2, "the jump to the spike")
    timeline.get_by_role("button", name=re.compile(r"^Cell \[3\]")).focus()
    lab.page.keyboard.press("ArrowLeft")
    lab.page.keyboard.press("Enter")
    wait_for(lambda: lab.active_cell() == 1, "the jump by keyboard")
    expect(lab.current.get_by_role("list", name="Cells that took the most")).to_contain_text("+1.0 GiB")
    assert button(lab.current, RESTART).bounding_box() == place  # or a click could land on the wrong restart

    lab.run(4, 4, 4, 4, 1)
    expect(lab.cell(4).locator(".nbgpu-badge")).to_have_text("GPU +100 MiB · grows with each run")
    expect(lab.cell(1).locator(".nbgpu-badge")).to_contain_text("GPU +1.0 GiB")  # it still holds what it first took

    lab.from_palette("Show memory badges on cells")
    expect(lab.notebook.locator(".nbgpu-badge")).to_have_count(0)
    lab.from_palette("Show memory badges on cells")
    expect(lab.notebook.locator(".nbgpu-badge")).to_have_count(3)


def test_settings_reach_the_kernel_and_bad_ones_change_nothing(lab):
    kernel_id = lab.open("form.ipynb", "import os; os.environ['CUDA_VISIBLE_DEVICES']")
    lab.current.get_by_text("Settings").click()
    limit, apply, status = (
        lab.current.get_by_label("Limit"),
        button(lab.current, "Apply"),
        lab.current.get_by_role("status"),
    )

    for text, complaint in (
        ("4", "ambiguous"),
        ("{open('ran', 'w')}", "not a size"),
        ("1GB --no-growth", "not a size"),
    ):
        limit.fill(text)
        apply.click()
        expect(status).to_contain_text(complaint)
    assert not (lab.machine.work / "ran").exists()
    assert wait_for(lambda: lab.kernel(kernel_id)["settings"])["limit"] is None

    limit.fill("１,５ gb")
    lab.current.get_by_label("Device").select_option("1")
    expect(lab.current.get_by_label("Growth")).to_be_checked()  # the page hears of the settings after the server
    lab.current.get_by_label("Growth").uncheck()
    apply.click()
    expect(lab.current.locator(".nbgpu-facts")).to_contain_text("Limit1.5 GiB")
    expect(lab.current).to_contain_text("growth off")
    expect(lab.output(0)).to_contain_text("'1'")
    assert lab.execution_counts() == [1]

    limit.fill("")
    apply.click()
    expect(lab.current.locator(".nbgpu-facts")).to_contain_text("Limitnone")


def test_freeing_from_the_palette_and_the_status_bar(lab):
    block = "class Block:\n    def __init__(self): self.at = hold(2048)\n    def __del__(self): free(self.at)\nBlock()"
    lab.open("free.ipynb", f"{LOAD_AND_HOLD}\nhold(914);", block)
    lab.run(0, 1)
    lab.close_panel()
    item = lab.page.locator(".nbgpu-status")
    expect(item).to_have_text("GPU: 3.0 GiB")
    item.get_by_role("button").click()
    expect(button(lab.current, "Free cached memory")).to_be_enabled()

    lab.from_palette("Free cached memory")

    expect(lab.current.get_by_role("status")).to_contain_text("2.0 GiB")
    expect(item).to_have_text("GPU: 1.0 GiB")
    assert lab.machine.gpu.used_mib() == 1024
    with lab.preferences(showStatusItem=False):
        expect(item).to_be_hidden()


def test_each_shortage_is_notified_once(lab):
    def notifications(words):
        return lab.toasts.filter(has_text=words)

    lab.open("full.ipynb", f"{IMPORT_HOLD}\nhold(7000);", "top = hold(500)", "free(top)")
    with lab.preferences(idleMinutes=0, fullPercent=90):
        lab.run(0, 1)
        expect(notifications("GPU 0 is nearly full")).to_have_count(1)
        expect(notifications("has been idle")).to_contain_text("full.ipynb")
        expect(lab.card(0)).to_contain_text("nearly full")
        lab.dismiss_toasts()

        lab.run(2)
        expect(lab.card(0)).not_to_contain_text("nearly full")
        lab.run(1)
        expect(lab.card(0)).to_contain_text("nearly full")
    with lab.preferences(fullPercent=1):
        expect(notifications("RAM is nearly full")).to_have_count(1)
    assert notifications("GPU").count() == 0


@pytest.mark.slow
def test_asks_at_most_once_a_second_less_when_closed_and_not_when_hidden(lab):
    def asked_during(action):
        began, before = time.monotonic(), len(requests)
        action()
        return len(requests) - before, time.monotonic() - began

    def set_hidden(hidden):
        lab.page.evaluate(
            """hidden => {
                Object.defineProperty(document, 'hidden', {value: hidden, configurable: true});
                document.dispatchEvent(new Event('visibilitychange'));
            }""",
            hidden,
        )

    lab.open("rate.ipynb", "pass")
    requests = lab.record_requests(SNAPSHOT)
    count, seconds = asked_during(lambda: [lab.run(0) and lab.page.wait_for_timeout(100) for _ in range(20)])
    assert 1 <= count <= seconds + 2

    lab.close_panel()
    set_hidden(True)
    lab.page.wait_for_timeout(1500)
    assert asked_during(lambda: lab.page.wait_for_timeout(3000))[0] == 0
    with lab.page.expect_request(re.compile(SNAPSHOT)):
        set_hidden(False)

    lab.page.wait_for_timeout(4000)  # the fast polls after coming back
    count, seconds = asked_during(lambda: lab.page.wait_for_timeout(4000))
    assert count <= seconds / 5 + 1


def test_figures_that_the_driver_withholds_are_unknown_and_not_zero(lab):
    lab.open("withheld.ipynb", f"{IMPORT_HOLD}\nhold(1938);")
    lab.run(0)
    lab.machine.gpu.set_faults(process_list="no_memory")
    expect(lab.current.locator(".nbgpu-headline")).to_contain_text("Unknown")
    expect(lab.card(0).get_by_role("listitem")).to_have_text(["Not attributed2.0 GiB"])
    expect(lab.card(0)).to_contain_text(lab.server.snapshot()["devices"][0]["processes_problem"])
    expect(lab.page.locator(".nbgpu-status")).to_have_text("GPU: unknown")

    lab.machine.gpu.set_faults(lost=1)
    expect(lab.card(1)).to_contain_text(wait_for(lambda: lab.server.snapshot()["devices"][1]["problem"]))
    expect(lab.card(0)).to_contain_text("2.0 / 8.0 GiB")


def test_a_driver_that_hangs_is_named_and_the_rest_goes_on(lab):
    lab.open("hung.ipynb", "1")
    lab.machine.gpu.set_faults(hang=True)

    expect(lab.panel).to_contain_text(wait_for(lambda: lab.server.snapshot()["gpu_problem"])[:25])
    expect(button(lab.current, RESTART)).to_be_enabled()

    lab.machine.gpu.set_faults()
    expect(lab.card(0)).to_contain_text("0 / 8.0 GiB")


@pytest.mark.parametrize(
    ("answer", "notice"),
    [({"status": 403, "json": {}}, "The server refused"), ({"json": {"version": 2}}, "another release of nbgpu")],
    ids=["expired login", "upgraded server"],
)
def test_marks_its_figures_stale_while_answers_are_unusable(lab, answer, notice):
    lab.open("stale.ipynb", "1")
    expect(lab.current).to_contain_text("stale.ipynb")

    with lab.page.route(re.compile(SNAPSHOT), lambda route: route.fulfill(**answer)):
        expect(lab.panel).to_contain_text(notice)
        expect(lab.panel).to_contain_text("These figures are stale")
        expect(button(lab.current, RESTART)).to_be_disabled()

    expect(lab.panel).not_to_contain_text("These figures are stale")
    expect(button(lab.current, RESTART)).to_be_enabled()
    lab.errors[:] = [error for error in lab.errors if "403" not in error]


def test_is_accessible_in_each_theme(lab):
    lab.neighbour(1426)
    lab.server.notebook("other.ipynb")
    lab.open("themes.ipynb", LOAD_AND_HOLD, "hold(914);", "hold(9000)")
    lab.run(0, 1, 2)
    for fold in ("Recent findings", "Settings"):
        lab.current.get_by_text(fold).click()
    button(lab.current, "Largest variables").click()
    expect(lab.current).to_contain_text("No variable holds GPU memory.")
    expect(lab.cell(1).locator(".nbgpu-badge")).to_be_visible()

    for theme in THEMES:
        lab.set_theme(theme)
        assert lab.accessibility_faults() == [], theme


def test_stays_readable_at_250_pixels_with_8_cards_and_50_kernels(lab):
    lab.open(LONG_NAMES[0], "1")
    lab.machine.gpu.set_cards(8)
    start_crowd(lab.server, kernels=49, cards=8)

    rows = lab.panel.locator("li[data-kernel]")
    expect(rows.filter(has_text=re.compile("[MG]iB.*GPU"))).to_have_count(49)
    expect(lab.card(7).get_by_text(re.compile(r"ipynb \+5$"))).to_be_visible()
    assert lab.card(7).bounding_box()["y"] + lab.card(7).bounding_box()["height"] < lab.panel.bounding_box()["height"]
    lab.card(0).get_by_text("GPU 0").click()
    expect(lab.card(0).get_by_role("listitem").last).to_contain_text("2 more")
    assert lab.panel.bounding_box()["width"] <= 251
    expect(first_restart_button(rows.last)).to_be_visible()
    cut_off = lab.panel.evaluate(
        """panel => [...panel.querySelectorAll('button:not(.nbgpu-mark), .nbgpu-figure, .nbgpu-bar')]
            .filter(node => node.getBoundingClientRect().right > panel.getBoundingClientRect().right)
            .map(node => node.outerHTML)"""
    )
    assert cut_off == []
    assert len({round(row.bounding_box()["height"] / 10) for row in rows.all()}) == 1, "a long name wrapped"
