"""`make test-gpu` on the simulated driver, with no network. That checks the checks, and says nothing about hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpu import FAKEGPU, MIB
from support.machine import FRAMEWORK_VARIABLES, python_of

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
#: Runs a command in a network namespace that has only its own loopback.
CUT_OFF = (
    *("unshare", "--map-root-user", "--net", sys.executable, "-c"),
    "import fcntl, os, socket, struct, sys\n"
    "SIOCSIFFLAGS, IFF_UP = 0x8914, 1\n"
    "fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', IFF_UP))\n"
    "os.execvp(sys.argv[1], sys.argv[1:])",
)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for options in ([], ["GPU_PYTHON=3.11"]):
        subprocess.run(["make", "gpu-wheels", f"GPU_WHEELS={folder}", *options], cwd=ROOT, check=True)
    return folder


def rehearse(machine, wheels, environment, selection=""):
    """Gives the finished command and its report, with that environment's Python as the node's `python3`."""
    report = machine.folder / "report.md"
    path = os.pathsep.join([str(Path(python_of(environment)).parent), str(FAKEGPU / "bin"), "/usr/bin", "/bin"])
    result = machine.run(
        *(
            *CUT_OFF,
            "make",
            "test-gpu",
            f"GPU_WHEELS={wheels}",
            f"GPU_REPORT={report}",
            f"GPU_OPTIONS=-k '{selection}'",
        ),
        cwd=ROOT,
        env={**FRAMEWORK_VARIABLES.get(environment, {}), "PATH": path, "PYTHON": "python3", "MAKEFLAGS": ""},
    )
    return result, report.read_text() if report.exists() else None


def outcomes(report):
    """Each check's outcome and notes, by its name."""
    rows = re.findall(r"^\| `\w+\.py::(.*?)` \| (.*?) \| \d+ \| (.*)\|$", report, re.MULTILINE)
    return {name: (outcome, notes.strip()) for name, outcome, notes in rows}


def test_the_wheels_are_few_enough_to_carry_and_are_ignored(wheels):
    assert 0 < sum(wheel.stat().st_size for wheel in wheels.glob("python3.12-x86_64/*.whl")) < 40 * MIB
    assert ".gpu-wheels/" in (ROOT / ".gitignore").read_text().split()


def test_a_node_with_large_unlike_cards_two_frameworks_and_no_jupyter(machine, wheels):
    assert machine.run(python_of("gpu-node"), "-c", "import IPython").returncode
    machine.gpu.set_cards(mib=[24576, 81559], capability=["8.6", "9.0"], reserved_mib=[330, 480])
    result, report = rehearse(machine, wheels, "gpu-node")
    assert result.returncode == 0, result.stdout + result.stderr
    assert report.startswith("# nbgpu on a simulated card")
    assert "H100 (simulated)" in report
    checks = outcomes(report)
    assert {notes for outcome, notes in checks.values() if outcome != "passed"} == {
        "skipped: CuPy is not installed",
        "skipped: TensorFlow is not installed",
    }
    assert "over_limit" in checks["test_a_limit_holds_and_is_named_as_the_cause[JAX]"][1]
    assert "PyTorch: 2.8.0" in checks["test_figures_free_and_a_verified_restart[PyTorch]"][1]
    assert machine.gpu.holders(0) == machine.gpu.holders(1) == {}


@pytest.mark.parametrize(
    ("environment", "process_list", "selection"),
    [
        ("cupy", "host_pids", "CuPy or charged or a_context or address_space or forked or unknown"),
        ("tf2", "no_memory", "TensorFlow"),
    ],
)
def test_a_container_without_figures_for_each_process(machine, wheels, environment, process_list, selection):
    machine.gpu.set_cards(1)
    machine.gpu.set_faults(process_list=process_list)
    result, report = rehearse(machine, wheels, environment, selection)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {outcome for outcome, _ in outcomes(report).values()} == {"passed"}


def test_an_exclusive_card(machine, wheels):
    machine.gpu.set_cards(mode="exclusive_process")
    result, report = rehearse(machine, wheels, "gpu-node", "error_46")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [outcome for outcome, _ in outcomes(report).values()] == ["passed"]


def test_a_card_that_breaks_an_assumption_fails_the_run_and_the_report_says_how(machine, wheels):
    machine.env["FAKEGPU_CONTEXT_MIB"] = "40"
    result, report = rehearse(machine, wheels, "gpu-node", "fixed_cost")
    assert result.returncode
    assert list(outcomes(report).values()) == [("failed", "MiB: [40, 40], and 110 in the simulator")]
    assert "assert 40 > 64" in report


def test_a_run_that_checks_nothing_fails(machine, wheels):
    machine.gpu.set_cards(0)
    result, report = rehearse(machine, wheels, "gpu-node", "fixed_cost")
    assert result.returncode
    assert "Nothing was checked" in result.stderr
    assert list(outcomes(report).values()) == [("skipped", "skipped: CUDA shows no device")]


def test_missing_wheels_are_named_with_the_command_that_fetches_them(machine):
    result, report = rehearse(machine, machine.work, "gpu-node")
    assert (bool(result.returncode), report) == (True, None)
    assert "make gpu-wheels GPU_PYTHON=3.12 GPU_ARCH=x86_64" in result.stderr
