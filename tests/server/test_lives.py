"""What the server says of a kernel stays true through page loads, renames, and restarts that are cut short."""

import concurrent.futures
import signal
import time

import pytest

from support.gpu import MIB
from support.kernel import IMPORT_HOLD
from support.server import Server, is_running
from support.waiting import PATIENCE_SECONDS, wait_for

#: Keeps a kernel from starting while there is a file `hold up`.
HELD_UP = ("sh", "-c", 'while [ -e "hold up" ]; do touch waiting; sleep 0.05; done; exec "$@"', "sh")


@pytest.fixture(scope="module")
def server(shared_machine):
    return Server(shared_machine)


def restart_as_jupyter_does(kernel):
    assert kernel.server.post(f"api/kernels/{kernel.id}/restart").ok
    kernel.connect()


def test_only_work_ends_an_idle_spell(server):
    kernel = server.notebook("idle.ipynb")

    def idle_since():
        asked = time.time()
        wait_for(lambda: server.snapshot()["time"] > asked + 0.5, "a new sample")
        return kernel.wait_for_row(lambda row: row["state"] == "idle")["idle_since"]

    def send(kind, **content):
        kernel._request(kind, {"comm_id": "c", "data": {}, **content})
        kernel.ok("pass", silent=True)

    before = time.time()
    kernel.ok("x = 1")
    worked = idle_since()
    assert before < worked < time.time()

    kernel.connect()
    send("comm_open", target_name="jupyter.widget.control")
    send("comm_msg")
    kernel.ok("%load_ext nbgpu", store_history=False)
    kernel.ok("%gpu_who --json", store_history=False)
    assert idle_since() == worked

    send("comm_msg")
    assert idle_since() > worked
    kernel.shut_down()


def test_settings_wait_for_a_restart_and_outlive_every_kind(server):
    kernel = server.notebook("pinned.ipynb")
    kernel.ok(f"%load_ext nbgpu\n{IMPORT_HOLD}; hold(10)\n%gpu_config --device 1 --limit 1GB")
    row = kernel.wait_for_row(lambda row: row["settings"] and row["settings"]["device"])
    assert (row["in_force"]["device"], row["in_force"]["waiting"]) == (None, ["device"])

    def die(kernel):
        kernel.run("import os; os.kill(os.getpid(), 9)")
        kernel.wait_for_row(lambda now: now["pid"] not in (None, row["pid"]))
        kernel.connect()

    for restart in (restart_as_jupyter_does, die, type(kernel).restart):
        restart(kernel)
        pid, started = kernel.pid, row["started"]
        row = kernel.wait_for_row(lambda row, pid=pid: row["pid"] == pid and row["in_force"])
        limit = {"amount": 1024 * MIB, "is_share": False}
        assert row["in_force"] == {"growth": True, "limit": limit, "device": "1", "waiting": []}
        assert kernel.eval("__import__('os').environ['CUDA_VISIBLE_DEVICES']") == "1"
        assert row["started"] > started
    kernel.shut_down()


def test_a_kernel_restarts_in_its_notebooks_present_folder(server):
    work = server.machine.work
    (work / "old").mkdir()
    kernel = server.notebook("old/moved.ipynb")

    (work / "old").rename(work / "new")
    assert server.request("PATCH", f"api/sessions/{kernel.session_id}", json={"path": "new/moved.ipynb"}).ok
    kernel.restart()
    assert kernel.eval("__import__('os').getcwd()") == str(work / "new")

    (work / "new").rmdir()
    restart_as_jupyter_does(kernel)
    assert kernel.eval("__import__('os').getcwd()") == str(work)
    kernel.shut_down()


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("shut down", 500, "The kernel was shut down"), ("stop", 503, "The server is stopping")],
)
def test_a_restart_that_is_cut_short_says_by_what(server, ending, status, words):
    """The second stops the file's server, so no later test may use that."""
    work = server.machine.work
    kernel = server.notebook(f"{ending}.ipynb", spec=server.machine.add_kernelspec(wrapper=HELD_UP))
    (work / "hold up").touch()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        restart = pool.submit(server.post, f"nbgpu/api/kernels/{kernel.id}/restart")
        wait_for((work / "waiting").exists, "the new process")
        pids = server.kernel_pids()
        if ending == "stop":
            server.process.send_signal(signal.SIGTERM)
        else:
            kernel.shut_down()
        answer = restart.result()

    assert (answer.status_code, answer.json()["message"][: len(words)]) == (status, words)
    wait_for(lambda: not any(map(is_running, pids)), "the new process to end")
    for name in ("hold up", "waiting"):
        (work / name).unlink()


def test_a_server_that_is_told_twice_to_stop_logs_no_error_of_ours(machine):
    server = Server(machine)
    server.notebook("slow to end.ipynb").ok("import atexit, time; atexit.register(time.sleep, 60)")
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: "Shutting down 1 kernel" in server.log, "the server to begin stopping")
    server.process.send_signal(signal.SIGTERM)
    server.process.wait(PATIENCE_SECONDS)
    assert server.log.count("received signal 15") == 2
    assert "stop_extension" not in server.log
