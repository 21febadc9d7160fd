"""The server notices deaths, and tells them from exits that were meant."""

import os
import signal

import psutil
import pytest

from support.gpu import CONTEXT_MIB, MIB
from support.kernel import IMPORT_HOLD
from support.server import Server, is_running
from support.waiting import wait_for

#: Writes in pieces and aborts with the GIL held, as a C++ library does. ipykernel's own reader, which needs no GIL
#: to read, takes the first piece to its grave.
NATIVE_ABORT = """
import ctypes, sys, time
libc = ctypes.PyDLL(None)
sys.setswitchinterval(60)
time.sleep(0.3)  # a thread that already waits for the GIL would still take it after the old interval
def abort():
    for piece in (b"terminate called after throwing an instance of '", b"std::bad_alloc'\\n  what():  std::bad_alloc"):
        libc.write(2, piece, len(piece)); libc.usleep(500000)
    libc.abort()
abort()
"""


@pytest.fixture(scope="module")
def server(shared_machine):
    # With Jupyter's own poll an hour away, only nbgpu can be what brings a dead kernel back.
    return Server(shared_machine, "--KernelRestarter.time_to_dead=3600", "--KernelRestarter.restart_limit=100")


@pytest.fixture(scope="module")
def reused_kernel(server):
    return server.notebook("dies.ipynb")


@pytest.fixture
def kernel(server, reused_kernel):
    reused_kernel.connect()
    reused_kernel.ok("pass")
    reused_kernel.wait_for_row(lambda row: row["death"] is None)
    reused_kernel.announcements.clear()
    return reused_kernel


def revived(kernel, old_pid):
    row = kernel.wait_for_row(lambda row: row["pid"] not in (None, old_pid))
    kernel.connect()
    return row


def test_a_kill_is_explained_with_the_last_figures_and_stands_until_a_cell_finishes(kernel):
    kernel.ok(f"{IMPORT_HOLD}; hold(2048 - {CONTEXT_MIB})")
    pid = kernel.wait_for_row(lambda row: row["gpu_bytes"] == 2048 * MIB)["pid"]
    os.kill(pid, signal.SIGKILL)

    assert kernel.collect("no such message").status == "died"
    revived(kernel, pid)
    death = kernel.wait_for_row(lambda row: row["death"])["death"]
    assert death["kind"] == "killed"
    assert "SIGKILL" in str(death)
    assert "2.0 GiB" in str(death["evidence"])
    assert kernel.server.snapshot(kernel=kernel.id)["timeline"]["events"][-1]["type"] == "death"

    kernel.ok("pass", silent=True)
    assert kernel.row["death"] == death
    assert kernel.ok("%load_ext nbgpu\n%gpu_explain").finding["summary"] == death["summary"]
    kernel.wait_for_row(lambda row: row["death"] is None)


def test_a_crash_names_the_running_cell_and_can_be_dismissed(server, kernel):
    kernel.ok("%load_ext nbgpu")
    pid = kernel.row["pid"]
    assert kernel.run("import ctypes\nctypes.string_at(0)", metadata={"cellId": "culprit"}).status == "died"
    death = kernel.wait_for_row(lambda row: row["death"])["death"]
    assert (death["kind"], death["cell_id"]) == ("crashed", "culprit")
    assert "SIGSEGV" in str(death)
    assert "string_at" in str(death["evidence"])
    revived(kernel, pid)
    assert server.delete(f"nbgpu/api/kernels/{kernel.id}/death").status_code == 204
    assert kernel.row["death"] is None


@pytest.mark.parametrize(
    "cell",
    ["import os, sys; print('farewell', file=sys.stderr); os.abort()", "ctypes.pythonapi.Py_FatalError(b'farewell')"],
    ids=["sys.stderr", "before a long stack"],
)
def test_the_last_output_of_an_abort_is_shown(kernel, cell):
    kernel.ok("%load_ext nbgpu\nimport ctypes, sys")
    kernel.ok("print('earlier', file=sys.stderr)")
    pid = kernel.pid
    assert kernel.run(cell).status == "died"

    evidence = kernel.wait_for_row(lambda row: row["death"])["death"]["evidence"]
    (output,) = (row["value"] for row in evidence if row["label"] == "Last output")
    assert output in ("farewell", "Fatal Python error: farewell")
    revived(kernel, pid)


@pytest.mark.parametrize("environment", [None, "py36"])
def test_last_words_of_a_kernel_without_nbgpu_are_read_and_ordinary_ones_still_show(server, environment):
    kernel = server.notebook(f"words-{environment}.ipynb", environment)
    word = f"native-{environment}"
    cell = kernel.send(f"import os, time; os.write(2, b'{word}\\n'); time.sleep(1)")
    if environment is None:  # older ipykernel never showed native output in a cell
        assert word in kernel.collect(cell, until=lambda result: word in result.stderr).stderr
    wait_for(lambda: word in server.log)

    assert kernel.run(NATIVE_ABORT).status == "died"

    death = kernel.wait_for_row(lambda row: row["death"])["death"]
    assert death["kind"] == "host_oom"
    assert "std::bad_alloc" in str(death["evidence"])
    assert server.log.count(word) == 1
    kernel.wait_for_row(lambda row: row["pid"])
    kernel.shut_down()


@pytest.mark.parametrize("code", ["exit()", "%load_ext nbgpu\nexit()", "import os; os._exit(0)"])
def test_an_exit_is_no_death(kernel, code):
    pid = kernel.row["pid"]
    kernel.send(code)
    revived(kernel, pid)
    assert kernel.row["death"] is None


def test_jupyters_own_restart_and_shutdown_are_no_deaths_even_by_signal(server):
    kernel = server.notebook("meant.ipynb")
    deaths = server.log.count("died")
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    kernel.ok("%load_ext nbgpu")
    kernel.collect(kernel.send(deaf), until=lambda result: result.stdout)
    server.post(f"api/kernels/{kernel.id}/restart").raise_for_status()
    kernel.connect()
    assert kernel.ok("%load_ext nbgpu\n%gpu_explain").findings == []
    assert [event["type"] for event in server.snapshot(kernel=kernel.id)["timeline"]["events"]] == ["restart"]
    kernel.collect(kernel.send(deaf), until=lambda result: result.stdout)
    kernel.shut_down()
    assert kernel.id not in [row["id"] for row in server.snapshot()["kernels"]]
    assert server.log.count("died") == deaths


def test_a_fork_that_keeps_the_ports_is_left_alone_and_the_kernel_comes_back(shared_machine, kernel):
    kernel.ok("import os, time\nfork = os.fork()\nif not fork: os.setsid(); time.sleep(600); os._exit(0)")
    fork, pid = psutil.Process(kernel.eval("fork")), kernel.row["pid"]
    shared_machine.cleanup.callback(fork.kill)
    wait_for(lambda: os.getsid(fork.pid) == fork.pid)
    os.kill(pid, signal.SIGKILL)
    revived(kernel, pid)
    assert kernel.row["death"]["kind"] == "killed"
    assert kernel.eval("6 * 7") == 42
    assert is_running(fork.pid)
    assert "Address already in use" not in kernel.server.log
