"""The verdict for each way of ending, given what a server saw."""

import re
from pathlib import Path

import pytest

from nbgpu.control.ending.postmortem import LastSeen, explain_death
from nbgpu.model import Host, ProcessId, Snapshot
from nbgpu.units import GIB, MIB

BAD_ALLOC = "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\n"
NO_DRIVER = "E cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected\n"
SLURM = "slurmstepd: error: Detected 1 oom_kill event in StepId=71.0. Some of the step tasks have been OOM Killed.\n"
ROOMY = Host(shm_total_bytes=8 * GIB, shm_used_bytes=0)
CAUSES = Path(__file__).parents[2] / "docs/causes.md"


@pytest.fixture
def verdict(tmp_path):
    def judge(returncode, stderr="", host=ROOMY):
        last_seen = LastSeen(ProcessId(1234, 1), snapshot=Snapshot(host=host), stderr=stderr)
        return explain_death(last_seen, returncode, None, tmp_path)

    return judge


@pytest.mark.parametrize(
    ("returncode", "cause"),
    [
        (-11, "segmentation_fault"),
        (139, "segmentation_fault"),
        (-6, "aborted"),
        (-7, "bus_error"),
        (-4, "illegal_instruction"),
        (-8, "arithmetic_fault"),
        (-15, "signalled"),
        (-40, "signalled"),
        (0, "exited"),
        (255, "exited"),
    ],
)
def test_each_ending_has_its_documented_cause(verdict, returncode, cause):
    finding = verdict(returncode)
    assert (finding.kind, finding.cause) == ("crashed", cause)
    assert re.search(rf"(?m)^### {cause}$", CAUSES.read_text())


@pytest.mark.parametrize(
    ("returncode", "stderr", "kind"),
    [
        (-6, BAD_ALLOC, "host_oom"),
        (-9, BAD_ALLOC, "killed"),
        (-9, SLURM, "host_oom"),
        (-6, BAD_ALLOC + "step done\n" * 200, "crashed"),
        (-11, NO_DRIVER, "crashed"),
    ],
    ids=["its own", "before a kill", "the scheduler's", "long before", "a warning"],
)
def test_output_counts_only_where_it_can_be_the_reason(verdict, returncode, stderr, kind):
    assert verdict(returncode, stderr).kind == kind


def test_a_bus_error_with_a_full_shm(verdict):
    finding = verdict(-7, host=Host(shm_total_bytes=64 * MIB, shm_used_bytes=64 * MIB, platform="docker"))
    assert (finding.kind, finding.confidence) == ("shm_exhausted", "likely")
    assert "--shm-size" in finding.actions[0].label


def test_the_last_output_is_short_and_as_a_terminal_showed_it(verdict):
    finding = verdict(-6, "old\n" * 50 + "x" * 100_000 + "\n 10%\r\x1b[32m100%\x1b[0m\r\n")
    [shown] = [row.value for row in finding.evidence if row.verbatim]
    assert shown.endswith("...\n100%")
    assert len(shown) < 1000


def test_ipykernels_start_up_warning_is_not_shown_as_last_words(verdict):
    finding = verdict(-6, "[IPKernelApp] WARNING | Kernel is running over TCP without encryption.\n")
    assert "Last output" not in [row.label for row in finding.evidence]


def test_an_abort_with_no_last_output_says_how_to_keep_it(verdict):
    assert any("%load_ext nbgpu" in row.value for row in verdict(-6, "").evidence)
    assert not any("%load_ext nbgpu" in row.value for row in verdict(-6, "its reason").evidence)
