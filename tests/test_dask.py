"""Real local Dask clusters on loopback, each worker a process with one simulated card."""

import pytest

from nbgpu.units import GIB, MIB
from support.gpu import CONTEXT_MIB, FAKEGPU
from support.server import kill_tree
from support.waiting import wait_for

IMPORTS = """
import dask, distributed, os
from nbgpu.dask import GpuPlugin
dask.config.set({"temporary-directory": os.getcwd(), "distributed.worker.profile.enabled": False})
no_dashboard = dict(dashboard=False, dashboard_address="127.0.0.1:0")
"""
START_THREADS = """
# Otherwise it finds its own address by looking up the route to a public one.
distributed.comm.inproc.global_manager._ip = "127.0.0.1"
client = distributed.Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0",
                            scheduler_kwargs=no_dashboard)
"""
START_CLUSTER = """
def worker_on(gpu):
    env = {"CUDA_VISIBLE_DEVICES": str(gpu)}
    options = dict(host="127.0.0.1", nthreads=1, dashboard_address=None, memory_limit=0, env=env)
    return {"cls": distributed.Nanny, "options": options}

scheduler = {"cls": distributed.Scheduler, "options": dict(host="127.0.0.1", **no_dashboard)}
cluster = distributed.SpecCluster({"left": worker_on(0), "right": worker_on(1)}, scheduler, silence_logs=50)
client = distributed.Client(cluster)
client.wait_for_workers(2)

def on(worker, function, *arguments):
    return client.submit(function, *arguments, workers=[worker], pure=False)
"""
DEFINE_HOLD = f"""
def hold(mib):
    import sys
    sys.path.append({str(FAKEGPU)!r})
    __import__("hold").hold(mib)
"""


def cluster_kernel(machine, environment=None):
    kernel = machine.kernel(environment)
    machine.cleanup.callback(kill_tree, kernel.pid)
    kernel.ok(IMPORTS + START_CLUSTER + DEFINE_HOLD)
    return kernel


def workers(kernel):
    (machine,) = kernel.ok("%gpu_status --cluster client --json").json()["machines"]
    return {worker["notebook"].split()[1]: worker for worker in machine["snapshot"]["kernels"]}


def evidence(finding):
    return "\n".join(f"{item['label']}: {item['value']}" for item in finding["evidence"])


@pytest.fixture(scope="module")
def kernel(shared_machine):
    kernel = cluster_kernel(shared_machine)
    kernel.ok("on('left', hold, 1000).result(); on('right', hold, 6000).result()")
    return kernel


@pytest.fixture
def plugin(kernel):
    kernel.ok("client.register_plugin(GpuPlugin())")
    yield
    kernel.ok("client.unregister_worker_plugin('nbgpu')")


def test_status_shows_each_workers_memory(kernel):
    held = {name: worker["gpu_bytes"] // MIB for name, worker in workers(kernel).items()}
    assert held == {"left": 1000 + CONTEXT_MIB, "right": 6000 + CONTEXT_MIB}
    text = kernel.ok("%gpu_status --cluster client").text
    assert "2 workers" in text
    assert text.index("GPU 0") < text.index("worker left") < text.index("GPU 1") < text.index("worker right")
    assert "worker left, worker right: not configured" in text


def test_plugin_configures_every_worker_and_can_be_undone(kernel):
    def variable(name):
        return kernel.eval(f"list(client.run(lambda: os.environ.get({name!r})).values())")

    kernel.ok("client.register_plugin(GpuPlugin(growth=False))")
    assert variable("TF_FORCE_GPU_ALLOW_GROWTH") == [None, None]
    kernel.ok("client.register_plugin(GpuPlugin(limit='2GB'))")
    assert variable("TF_FORCE_GPU_ALLOW_GROWTH") == ["true", "true"]
    assert variable("CUPY_GPU_MEMORY_LIMIT") == [str(2 * GIB)] * 2
    assert "worker left, worker right: growth on, limit 2.0 GiB" in kernel.ok("%gpu_status --cluster client").text
    kernel.ok("client.unregister_worker_plugin('nbgpu')")
    assert variable("CUPY_GPU_MEMORY_LIMIT") == [None, None]


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    "code",
    [
        "on('right', hold, 3000).result()",
        "client.gather([client.submit(str, on('right', hold, 3000))])",
        "dask.delayed(hold)(3000).compute(workers=['right'])",
    ],
    ids=["result", "dependent", "compute"],
)
def test_oom_is_explained_with_that_workers_figures(kernel, code):
    result = kernel.run(code)
    finding = result.finding
    assert (result.status, finding["kind"]) == ("error", "gpu_oom")
    assert finding["summary"].startswith("On Dask worker right: ")
    assert "GPU 1" in evidence(finding)
    assert "6.0 GiB" in evidence(finding)
    assert "GPU 0" not in evidence(finding)
    assert {action["type"] for action in finding["actions"]} <= {"advice", "code"}
    assert "nbgpu run" not in str(finding["actions"])
    assert "client.restart_workers(['tcp://127.0.0.1:" in finding["actions"][-1]["code"]


@pytest.mark.usefixtures("plugin")
def test_same_error_on_two_workers_is_told_apart(kernel):
    kernel.ok("first = on('left', hold, 7500); distributed.wait(first); distributed.wait(on('right', hold, 7500))")
    assert kernel.run("first.result()").finding["summary"].startswith("On Dask worker left: ")


@pytest.mark.usefixtures("plugin")
def test_the_kernels_own_failure_is_not_blamed_on_a_worker(kernel):
    kernel.run("on('right', hold, 7500).result()")
    finding = kernel.run("hold(7500)").finding
    assert "Dask" not in finding["summary"] + evidence(finding)
    assert "restart" in {action["type"] for action in finding["actions"]}


@pytest.mark.usefixtures("plugin")
def test_other_errors_show_nothing(kernel):
    result = kernel.run("on('left', int, 'x').result()")
    assert (result.errors[0]["ename"], result.findings) == ("ValueError", [])


def test_a_slow_driver_never_holds_up_a_workers_event_loop(kernel, shared_machine):
    kernel.ok(
        "def watch_the_loop():\n"
        "    import builtins, sys\n"
        "    builtins.waits = []\n"
        "    def note(frame, event, argument):\n"
        "        if event == 'call' and frame.f_code.co_name in ('read_gpus', 'read_holders', 'pools'):\n"
        "            builtins.waits.append(frame.f_code.co_name)\n"
        "    sys.setprofile(note)\n"
        "client.run(watch_the_loop)"
    )
    shared_machine.gpu.set_faults(delay_ms=20)
    try:
        kernel.ok("client.register_plugin(GpuPlugin(limit='7GB'))")
        finding = kernel.run("on('right', hold, 3000).result()").finding
        assert set(workers(kernel)) == {"left", "right"}
    finally:
        shared_machine.gpu.set_faults()
        kernel.ok("client.unregister_worker_plugin('nbgpu'); client.run(lambda: __import__('sys').setprofile(None))")
    assert finding["summary"].startswith("On Dask worker right: ")
    assert kernel.eval("list(client.run(lambda: __import__('builtins').waits).values())") == [[], []]


def test_without_the_plugin_no_figures_are_invented(kernel):
    kernel.ok("client.register_plugin(GpuPlugin()); on('left', hold, 7500).exception()")
    kernel.ok("client.unregister_worker_plugin('nbgpu')")
    finding = kernel.run("on('right', hold, 7500).result()").finding
    assert finding["kind"] == "gpu_oom"
    assert "GiB" not in evidence(finding)
    assert "GpuPlugin" in finding["actions"][-1]["code"]


def test_a_look_that_ends_after_the_plugin_has_gone_is_not_taken_for_a_later_failure(kernel, shared_machine):
    kernel.ok("client.register_plugin(GpuPlugin())")
    shared_machine.gpu.set_faults(delay_ms=20)
    kernel.ok("failed = on('left', hold, 9000); failed.exception(); client.unregister_worker_plugin('nbgpu')")
    wait_for(
        lambda: kernel.eval("any('finding' in it and it['task'] == failed.key for _, it in client.get_events('nbgpu'))")
    )
    shared_machine.gpu.set_faults()
    assert "GiB" not in evidence(kernel.run("on('right', hold, 9000).result()").finding)


def test_mistakes_get_one_sentence(kernel):
    assert "needs a Dask Client" in kernel.run("%gpu_status --cluster cluster").text
    assert "ambiguous without a unit" in kernel.run("GpuPlugin(limit=4)").errors[0]["evalue"]
    kernel.ok("closed = distributed.Client(cluster, set_as_default=False); closed.close()")
    assert "closed" in kernel.run("%gpu_status --cluster closed").text


@pytest.mark.slow
def test_a_stuck_worker_costs_only_its_own_row(kernel):
    kernel.ok(f"import signal; os.kill({workers(kernel)['left']['pid']}, signal.SIGSTOP)")
    try:
        answer = kernel.ok("%gpu_status --cluster client --json").json()
    finally:
        kernel.ok("os.kill(cluster.workers['left'].pid, signal.SIGCONT)")
    assert [worker["notebook"] for worker in answer["machines"][0]["snapshot"]["kernels"]] == ["worker right"]
    assert list(answer["unreachable"].values()) == ["it did not answer within 10 s"]


def test_workers_that_are_threads_share_the_kernels_settings_and_figures(machine):
    kernel = machine.kernel()
    kernel.ok(IMPORTS + START_THREADS + DEFINE_HOLD + "client.register_plugin(GpuPlugin(growth=False))")
    assert kernel.eval("os.environ['TF_FORCE_GPU_ALLOW_GROWTH']") == "true"
    assert "GPU 0" in evidence(kernel.run("client.submit(hold, 9000).result()").finding)


@pytest.mark.slow
def test_limit_holds_in_real_cupy_also_after_a_restart_and_the_advice_lifts_it(machine):
    kernel = cluster_kernel(machine, "dask")
    kernel.ok(
        "client.register_plugin(GpuPlugin(limit='1GB')); client.restart_workers(['right'])\n"
        "def allocate(mib):\n"
        "    import builtins, cupy\n"
        "    builtins.kept = cupy.cuda.alloc(mib << 20)\n"
        "on('left', allocate, 600).result(); on('right', allocate, 200).result()"
    )
    pools = {name: worker["pools"][0] for name, worker in workers(kernel).items()}
    assert (pools["left"]["in_use_bytes"], pools["right"]["in_use_bytes"]) == (600 * MIB, 200 * MIB)
    for name in pools:
        finding = kernel.run(f"on({name!r}, allocate, 2048).result()").finding
        assert (finding["cause"], finding["requested_bytes"]) == ("over_limit", 2 * GIB)
        assert f"On Dask worker {name}" in finding["summary"]
    kernel.ok(finding["actions"][0]["code"])
    kernel.ok("on('right', allocate, 2048).result()")
