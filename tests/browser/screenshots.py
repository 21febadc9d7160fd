"""Takes the pictures in docs/images, on the simulated driver.

PYTHONPATH=tests .venv/bin/python -m browser.screenshots [FOLDER]
"""

import contextlib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy
from PIL import Image
from playwright.sync_api import expect

from support.browser import Lab, button, chromium, lab_server, write_settings
from support.kernel import IMPORT_HOLD
from support.machine import Machine
from support.notebooks import NO_COPYING

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"
THEMES = {"dark": "JupyterLab Dark", "light": "JupyterLab Light"}
EXACT_COLOURS = 64
# A bare Linux has only DejaVu Sans, which is far wider than any desktop's font.
FONTS = dict.fromkeys(("ui-font-family", "content-font-family"), "'Noto Sans', 'Noto Sans CJK JP', sans-serif")
TRAINING = (
    "%load_ext nbgpu\n%xmode Minimal\nimport torch\nfrom torch import nn",
    "model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))).cuda().eval()",
    "features = torch.empty(65_536, 4096, device='cuda')",
    "for batch in features.split(32_768):\n    score = model(batch).mean().item()\nprint('scored', len(features))",
)
SWEEP = (
    "%load_ext nbgpu\nimport torch",
    "table = torch.empty(600 << 20, dtype=torch.uint8, device='cuda')",
    "%gpu_park",
)
#: Or the parked data would not show in RAM.
COPYING = {"FAKEGPU_COPY_LIMIT_MIB": "1024"}
CRASH = "import ctypes\nctypes.string_at(0)  # a bug in native code"


def save(target, path):
    """A palette makes the file a third of the size. It would tint the greys, so the commonest colours stay exact."""
    image = Image.open(io.BytesIO(target.screenshot())).convert("RGB")
    rough = image.quantize(256 - EXACT_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    pixels, indices, palette = numpy.asarray(image), numpy.array(rough), rough.getpalette()
    for _, colour in sorted(image.getcolors(1 << 24), reverse=True)[:EXACT_COLOURS]:
        indices[(pixels == colour).all(axis=-1)] = len(palette) // 3
        palette += colour
    exact = Image.fromarray(indices)
    exact.putpalette(palette)
    exact.save(path, optimize=True)


def save_in_each_theme(lab, folder, **targets):
    for name, theme in THEMES.items():
        lab.set_theme(theme)
        lab.page.mouse.move(0, 0)
        for subject, target in targets.items():
            save(target, folder / f"{subject}-{name}.png")


def start_lab(machine, browser):
    write_settings(machine, "@jupyterlab/apputils-extension:themes", overrides=FONTS)
    server = lab_server(machine, env={"TORCH_CPP_LOG_LEVEL": "ERROR"})
    write_settings(machine, "nbgpu:plugin", notify=False)
    lab = Lab(browser, server, viewport={"width": 1180, "height": 1128}, device_scale_factor=1.5)
    lab.command("application:toggle-left-area")
    lab.open_panel()
    return lab


def add_torch_kernel(machine, name, variables):
    spec = json.loads((machine.kernelspecs / machine.add_kernelspec("torch") / "kernel.json").read_text())
    spec.update(display_name="Python 3", env={**spec.get("env", {}), **variables})
    (machine.kernelspecs / name).mkdir()
    (machine.kernelspecs / name / "kernel.json").write_text(json.dumps(spec))
    return name


def run_slowly(lab, name, cells, spec):
    lab.open(name, *cells, spec=spec)
    for index in range(len(cells)):
        lab.page.wait_for_timeout(3000)  # so that the cells stand apart on the timeline
        lab.run(index)


def show_parking(lab, folder):
    run_slowly(lab, "sweep.ipynb", SWEEP, add_torch_kernel(lab.machine, "copying", COPYING))
    expect(lab.current.locator(".nbgpu-state")).to_contain_text("parked")
    lab.page.wait_for_timeout(3000)  # so that the fall shows on the timeline
    save_in_each_theme(lab, folder, parked=lab.current)
    lab.close_notebook()


def show_a_fix(lab, folder):
    lab.neighbour(402)
    lab.neighbour(500, device=1)
    run_slowly(lab, "train.ipynb", TRAINING, add_torch_kernel(lab.machine, "light", NO_COPYING))
    lab.page.evaluate("[...jupyterapp.shell.widgets('main')].filter(tab => !tab.context).forEach(tab => tab.close())")
    finding = lab.notebook.locator(".nbgpu-finding")
    expect(finding).to_be_visible()
    save_in_each_theme(lab, folder, finding=finding)

    button(finding, "Insert the fix").first.click()
    expect(lab.cell(len(TRAINING) + 1)).to_be_visible()
    expect(lab.run(len(TRAINING), len(TRAINING) + 1)).to_contain_text("scored 65536")
    bar = lab.current.get_by_role("group", name="What holds its memory")
    expect(bar).to_contain_text("when last idle")
    bar.get_by_role("button", name="data").click()
    lab.page.wait_for_timeout(3000)
    lab.cell(len(TRAINING) - 1).evaluate("cell => cell.scrollIntoView()")
    lab.page.mouse.move(0, 0)
    save(lab.page, folder / "overview.png")
    lab.page.set_viewport_size({"width": 1180, "height": 1250})
    save_in_each_theme(lab, folder, panel=lab.panel)


def show_the_manuals_estimate(lab, folder):
    cells = re.findall(r"```python\n(.*?)\n```", (IMAGES.parent / "fit.md").read_text(), re.DOTALL)[:2]
    lab.open("fit.ipynb", "%load_ext nbgpu", *cells, environment="torch")
    save_in_each_theme(lab, folder, estimate=lab.run(0, 1, 2).locator(".nbgpu-estimate"))


def show_a_death(lab, folder):
    lab.open("native.ipynb", "%load_ext nbgpu", f"{IMPORT_HOLD}; hold(914);", CRASH)
    lab.run(0, 1)
    lab.start(2)
    expect(lab.notebook.locator(".nbgpu-death")).to_be_visible()
    expect(lab.dialog).to_have_count(0)
    save_in_each_theme(lab, folder, death=lab.notebook.locator(".nbgpu-death"))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Machine(home)) as machine, chromium() as browser:
        lab = start_lab(machine, browser)
        for show in (show_parking, show_a_fix, show_the_manuals_estimate, show_a_death):
            show(lab, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else IMAGES)
