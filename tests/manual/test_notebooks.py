"""The notebooks that ship with nbgpu, run cell by cell as a reader would."""

import re
from pathlib import Path

import nbformat
import pytest

from support.notebooks import NO_COPYING
from support.waiting import wait_for

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"


def run_notebook(kernel, name):
    """Gives each code cell's result. A cell fails, or ends the kernel, if and only if it is tagged so."""
    results = []
    for cell in nbformat.read(NOTEBOOKS / name, 4).cells:
        if cell.cell_type != "code":
            continue
        tags = cell.metadata.get("tags", [])
        results.append(kernel.run(cell.source))
        if "ends-kernel" in tags:
            wait_for(lambda: not kernel.manager.is_alive(), "the kernel to end")
            kernel.restart()
        else:
            assert results[-1].status == ("error" if "raises-exception" in tags else "ok"), results[-1].text
    return results


def findings(results):
    return [(finding["kind"], finding["cause"]) for result in results for finding in result.findings]


def test_the_tour(machine):
    kernel = machine.kernel("tf2", load=False)
    results = run_notebook(kernel, "tour.ipynb")
    assert any("on the GPU" in result.stdout for result in results)
    assert any("table" in result.stdout and "1.2 GiB" in result.stdout for result in results)

    (finding,) = (finding for result in results for finding in result.findings)
    assert (finding["kind"], finding["pattern"]) == ("gpu_oom", "second_copy")
    assert ("data", ["table"]) in [(row["category"], row["names"]) for row in finding["held"]]
    assert [kernel.ok(cell).stdout for cell in finding["actions"][0]["cells"]][-1] == "It passed.\n"


@pytest.mark.parametrize("environment", [None, "tf2"], ids=["no TensorFlow", "TensorFlow"])
def test_the_tour_without_a_gpu(machine_without_gpu, environment):
    results = run_notebook(machine_without_gpu.kernel(environment, load=False), "tour.ipynb")
    assert [kind for kind, _ in findings(results)] == ["host_oom"]
    assert any("in RAM" in result.stdout for result in results)


@pytest.mark.slow
def test_sharing_a_card(machine):
    neighbour = machine.neighbour(5000, device=0)
    kernel = machine.kernel("tf2", load=False)
    results = run_notebook(kernel, "sharing-a-card.ipynb")
    assert (list(machine.gpu.holders(0)), list(machine.gpu.holders(1))) == ([neighbour.pid], [kernel.pid])
    assert findings(results) == [("gpu_oom", "larger_than_device")]
    assert not any("never printed" in result.stdout for result in results)


@pytest.mark.slow
def test_recovering_from_an_oom(machine):
    results = run_notebook(machine.kernel("tf2", load=False), "recovering-from-oom.ipynb")
    assert results[-1].value == "(array([0.  , 0.25, 0.5 , 0.75, 1.  ]), 600)"
    assert machine.gpu.used_mib() == 0


@pytest.mark.slow
def test_five_mistakes_are_each_followed_by_the_fix_that_nbgpu_writes(machine):
    results = run_notebook(machine.kernel("torch", load=False, env=NO_COPYING), "five-mistakes.ipynb")
    sources = [it.source for it in nbformat.read(NOTEBOOKS / "five-mistakes.ipynb", 4).cells if it.cell_type == "code"]
    failures = [(result.finding, following) for result, following in zip(results, sources[1:]) if result.findings]
    assert len({finding["pattern"] for finding, _ in failures}) == 5
    for finding, following in failures:
        assert following in [action["code"] for action in finding["actions"]]


def test_a_dead_kernel(machine_without_gpu):
    results = run_notebook(machine_without_gpu.kernel(load=False), "dead-kernel.ipynb")
    assert [kind for kind, _ in findings(results)] == ["host_oom", "host_oom"]
    assert "std::bad_alloc" in results[2].text
    assert results[-1].value == "[1, 2, 3]"


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_is_valid_and_saved_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_will_it_fit(machine):
    *_, too_large, here, rented, real = run_notebook(machine.kernel("torch", load=False), "will-it-fit.ipynb")
    assert "It does not fit" in too_large.text
    sizes = [int(re.search(r"batch_size = (\d+)", result.text)[1]) for result in (here, rented)]
    assert 4096 < sizes[0] < 12_000 < sizes[1]
    estimated, reserved = map(int, re.findall(r"\d+", real.stdout))
    assert estimated == pytest.approx(reserved, rel=0.05)
