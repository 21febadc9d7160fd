"""Takes the pictures in docs/images, on the simulated driver.

PYTHONPATH=tests .venv/bin/python -m browser.screenshots [FOLDER]
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from support.browser import Lab, button, chromium, lab_server, write_settings
from support.kernel import IMPORT_HOLD
from support.machine import Machine
from support.notebooks import NO_COPYING

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"
THEMES = {"dark": "JupyterLab Dark", "light": "JupyterLab Light"}
# A bare Linux has only DejaVu Sans, which is far wider than any desktop's font.
FONTS = dict.fromkeys(("ui-font-family", "content-font-family"), "'Noto Sans', 'Noto Sans CJK JP', sans-serif")
TRAINING = (
    "%load_ext nbgpu\n%xmode Minimal\nimport torch\nfrom torch import nn",
    "model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))).cuda().eval()",
    "features = torch.empty(65_536, 4096, device='cuda')",
    "for batch in features.split(32_768):\n    score = model(batch).mean().item()\nprint('scored', len(features))",
)
SWEEP = "%load_ext nbgpu\nimport torch\ntable = torch.empty(600 << 20, dtype=torch.uint8, device='cuda')"
FIT = "%%gpu_fit\nmodel(features).mean().backward()"
CRASH = "import ctypes\nctypes.string_at(0)  # a bug in native code"


def save(target, path):
    """Flat colours fit a palette, which makes the file a third of the size."""
    image = Image.open(io.BytesIO(target.screenshot())).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)


def save_in_each_theme(lab, folder, **targets):
    for name, theme in THEMES.items():
        lab.set_theme(theme)
        lab.page.mouse.move(0, 0)
        for subject, target in targets.items():
            save(target, folder / f"{subject}-{name}.png")


def start_lab(machine, browser):
    write_settings(machine, "@jupyterlab/apputils-extension:themes", overrides=FONTS)
    server = lab_server(machine, env={"TORCH_CPP_LOG_LEVEL": "ERROR", **NO_COPYING})
    write_settings(machine, "nbgpu:plugin", notify=False)
    lab = Lab(browser, server, viewport={"width": 1180, "height": 800}, device_scale_factor=1.5)
    lab.command("application:toggle-left-area")
    lab.open_panel()
    lab.page.evaluate("jupyterapp.shell._hsplitPanel.setRelativeSizes([0, 0.745, 0.255])")
    return lab


def take_pictures(lab, folder):
    lab.server.notebook("sweep.ipynb", "torch").ok(f"{SWEEP}\n%gpu_park")
    lab.neighbour(402)
    lab.neighbour(500, device=1)
    spec = lab.machine.kernelspecs / lab.machine.add_kernelspec("torch") / "kernel.json"
    spec.write_text(json.dumps({**json.loads(spec.read_text()), "display_name": "Python 3"}))
    lab.open("train.ipynb", *TRAINING, spec="torch")
    lab.page.evaluate("[...jupyterapp.shell.widgets('main')].filter(tab => !tab.context).forEach(tab => tab.close())")
    for index in range(len(TRAINING)):
        lab.page.wait_for_timeout(3000)  # so that the cells stand apart on the timeline
        lab.run(index)
    finding = lab.notebook.locator(".nbgpu-finding")
    expect(finding).to_be_visible()
    lab.page.set_viewport_size({"width": 1180, "height": 1200})
    save_in_each_theme(lab, folder, finding=finding)

    button(finding, "Insert the fix").first.click()
    expect(lab.cell(len(TRAINING) + 1)).to_be_visible()
    expect(lab.run(len(TRAINING), len(TRAINING) + 1)).to_contain_text("scored 65536")
    bar = lab.current.get_by_role("group", name="What holds its memory")
    expect(bar).to_contain_text("As of its last idle moment")
    bar.get_by_role("button", name="data").click()
    lab.page.wait_for_timeout(3000)
    lab.cell(len(TRAINING) - 1).evaluate("cell => cell.scrollIntoView()")
    lab.page.mouse.move(0, 0)
    save(lab.page, folder / "overview.png")
    save_in_each_theme(lab, folder, panel=lab.panel)

    lab.page.evaluate(
        "source => void jupyterapp.shell.currentWidget.model.sharedModel.addCell({cell_type: 'code', source})", FIT
    )
    save_in_each_theme(lab, folder, estimate=lab.run(len(TRAINING) + 2).locator(".nbgpu-estimate"))

    lab.open("native.ipynb", "%load_ext nbgpu", f"{IMPORT_HOLD}; hold(914);", CRASH)
    lab.run(0, 1)
    lab.start(2)
    expect(lab.notebook.locator(".nbgpu-death")).to_be_visible()
    expect(lab.dialog).to_have_count(0)
    save_in_each_theme(lab, folder, death=lab.notebook.locator(".nbgpu-death"))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Machine(home)) as machine, chromium() as browser:
        take_pictures(start_lab(machine, browser), folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else IMAGES)
