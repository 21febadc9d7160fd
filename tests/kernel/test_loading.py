"""Loading does no harm, survives faults, and can be undone."""

import json
import sys

import pytest

from nbgpu.frameworks.registry import DRY_RUNS
from nbgpu.kernel.magics import MAGICS
from nbgpu.kernel.registration import NAMES
from support.kernel import IMPORT_HOLD
from support.machine import python_of
from support.waiting import wait_for

FINGERPRINT = """
def fingerprint():
    import faulthandler, os, sys, threading
    shell = get_ipython()
    opened = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    # IPython's history and the simulated driver open files at times of their own; a listing shows its own, closed.
    not_ours = (os.environ["IPYTHONDIR"], os.environ["FAKEGPU_DIR"])
    opened = [path for path in opened if not path.rpartition("/fd/")[2].isdigit()]
    return {
        "magics": sorted(name for form in shell.magics_manager.magics.values() for name in form if "gpu" in name),
        "hooks": {event: len(hooks) for event, hooks in shell.events.callbacks.items()},
        "transformers": len(shell.input_transformers_cleanup),
        "finders": len(sys.meta_path),
        "stderr": os.fstat(2).st_ino,
        "threads": [thread.name for thread in threading.enumerate() if "nbgpu" in thread.name],
        "descriptors": sorted(path for path in opened if not path.startswith(not_ours)),
        "faulthandler": faulthandler.is_enabled(),
        "environment": dict(os.environ),
    }
"""


@pytest.mark.parametrize("environment", [None, "tf1"], ids=["current", "python3.7"])
def test_prints_one_line_and_starts_nothing(machine, environment):
    kernel = machine.kernel(environment, load=False)
    result = kernel.ok("%load_ext nbgpu")
    assert len(result.text.splitlines()) == 1
    assert "growth on" in result.stdout
    assert "2 × RTX 3070 (simulated)" in result.stdout
    assert machine.gpu.used_mib(0) == machine.gpu.used_mib(1) == 0
    assert kernel.eval("sorted({'tensorflow', 'torch', 'jupyter_server'} & set(__import__('sys').modules))") == []
    assert "libcuda" not in kernel.eval("open('/proc/self/maps').read()")
    assert kernel.ok("x = 1").text == ""
    kernel.ok("%gpu_config?")
    assert "--limit SIZE" in kernel.eval("get_ipython().object_inspect_text('%gpu_config')")
    assert "Set growth, limit" in kernel.eval("get_ipython().magics_manager.lsmagic_docs()['line']['gpu_config']")


def test_every_magic_is_offered():
    assert sorted(NAMES["line"]) == sorted(MAGICS)


def test_loading_imports_only_what_it_needs(machine):
    kernel = machine.kernel(load=False)
    kernel.ok("import sys; before = set(sys.modules)")
    kernel.ok("%load_ext nbgpu")
    dear = ("psutil", "rich", "ipywidgets", "cloudpickle", "nbgpu.diagnosis", "nbgpu.kernel.magics")
    assert [name for name in kernel.eval("list(set(sys.modules) - before)") if name.startswith(dear)] == []


def test_importing_the_package_loads_nothing_else(machine):
    modules = machine.run(sys.executable, "-c", "import sys, nbgpu; print(*sys.modules)").stdout.split()
    assert [name for name in modules if name.startswith(("nbgpu.", "IPython", "pynvml", "psutil"))] == []


def needs(module, library):
    """A dry run is loaded only where its framework is."""
    return any(library == run.libraries[0] and module.startswith(run.module.rpartition(".")[0]) for run in DRY_RUNS)


def test_every_kernel_side_module_imports_on_python_3_7(machine):
    script = (
        "import importlib, pkgutil, nbgpu\n"
        "def visit(package):\n"
        "    for found in pkgutil.iter_modules(package.__path__, package.__name__ + '.'):\n"
        "        if found.name in ('nbgpu.server', 'nbgpu.cli', 'nbgpu.__main__'): continue\n"
        "        try: module = importlib.import_module(found.name)\n"
        "        except ModuleNotFoundError as error: print(found.name, error.name); continue\n"
        "        if found.ispkg: visit(module)\n"
        "visit(nbgpu)"
    )
    done = machine.run(python_of("tf1"), "-c", script, env=machine.variables_for("tf1"))
    assert done.returncode == 0, done.stderr
    lacking = {library for module, library in map(str.split, done.stdout.splitlines()) if not needs(module, library)}
    assert lacking <= {"ipywidgets", "cloudpickle", "distributed"}


def test_no_gpu_is_an_ordinary_case(machine_without_gpu):
    kernel = machine_without_gpu.kernel(load=False)
    assert "no GPU (" in kernel.ok("%load_ext nbgpu").stdout
    snapshot = kernel.ok("%gpu_status --json").json()
    assert (snapshot["devices"], bool(snapshot["gpu_problem"])) == ([], True)
    status = kernel.ok("%gpu_status").text
    assert "RAM" in status
    assert "/dev/shm" in status
    for cell in ("%gpu_config", "%gpu_free", "%gpu_who", "%gpu_history", "%gpu_explain", "%%gpu_guard\nx = 1"):
        result = kernel.ok(cell)
        assert result.text
        assert "could not" not in result.text


def test_status_gives_this_kernel_its_own_memory(machine):
    kernel = machine.kernel()
    machine.neighbour(2000)
    kernel.ok(f"{IMPORT_HOLD}; hold(890)")
    snapshot = kernel.ok("%gpu_status --json").json()
    assert [(row["pid"], row["gpu_bytes"] >> 20) for row in snapshot["kernels"]] == [(kernel.pid, 1000)]
    assert snapshot["devices"][0]["used_bytes"] >> 20 == 3110


def test_unloading_undoes_everything_and_reloading_doubles_nothing(machine):
    kernel = machine.kernel(load=False)
    kernel.ok(FINGERPRINT)
    bare = kernel.eval("fingerprint()")
    kernel.ok("%load_ext nbgpu")
    loaded = kernel.eval("fingerprint()")
    assert loaded != bare

    kernel.ok("%reload_ext nbgpu")
    passing = {"stderr": 0, "threads": [], "descriptors": 0}
    assert {**kernel.eval("fingerprint()"), **passing} == {**loaded, **passing}
    kernel.ok(IMPORT_HOLD)
    assert len(kernel.run("hold(100_000)").findings) == 1

    kernel.ok("%gpu_config --limit 2GB --device 1")
    assert kernel.ok("%unload_ext nbgpu").text == ""
    wait_for(lambda: not kernel.eval("fingerprint()")["threads"], "nbgpu's threads to end")
    assert kernel.eval("fingerprint()") == bare
    assert kernel.run("hold(100_000)").findings == []


def test_unloading_after_a_cell_took_our_hooks_away_fails_no_cell(machine):
    kernel = machine.kernel()
    kernel.ok("get_ipython().input_transformers_cleanup.pop()")
    assert "could not undo" in kernel.ok("%unload_ext nbgpu").stdout
    assert kernel.eval("get_ipython().events.callbacks['post_run_cell']") == []
    assert kernel.ok("%load_ext nbgpu").stdout.startswith("nbgpu: growth on")


def test_an_unusable_runtime_folder_is_said_once_and_fails_no_cell(machine):
    (machine.folder / "file").touch()
    kernel = machine.kernel(load=False)
    kernel.ok(f"import os; os.environ['JUPYTER_RUNTIME_DIR'] = {str(machine.folder / 'file' / 'runtime')!r}")
    assert kernel.ok("%load_ext nbgpu").stdout.count("cannot write to") == 1
    kernel.ok(IMPORT_HOLD)
    assert kernel.ok("hold(890);").text == ""
    assert kernel.run("hold(100_000)").finding["kind"] == "gpu_oom"
    assert kernel.ok("%gpu_status --json").json()["kernels"][0]["gpu_bytes"] >> 20 == 1000


def test_a_disk_that_fills_later_is_said_once_and_fails_no_cell(machine):
    kernel = machine.kernel(env={"IPYTHONDIR": str(machine.folder)})
    kernel.ok("get_ipython().history_manager.db_cache_size = 1000")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))"
    assert "".join(kernel.ok(cell).stdout for cell in (full, "x = 1", "x = 2")).count("cannot write to") == 1


def test_a_fork_in_a_cell_leaves_the_kernels_figures_alone(machine):
    kernel = machine.kernel()
    kernel.ok(f"{IMPORT_HOLD}; import multiprocessing, nbgpu")
    kernel.ok("def cards(_): return len(nbgpu.snapshot().devices)")
    assert kernel.ok(
        "with multiprocessing.get_context('fork').Pool(2) as pool: print(pool.map(cards, [1, 2]))"
    ).json() == [2, 2]
    assert "GPU +500 MiB" in kernel.ok("%%gpu_guard\nhold(390);").stdout


def test_loaded_at_start_up_it_is_silent_until_asked(machine):
    spec = machine.kernelspecs / machine.add_kernelspec() / "kernel.json"
    content = json.loads(spec.read_text())
    spec.write_text(json.dumps({**content, "argv": [*content["argv"], "--ext=nbgpu"]}))
    kernel = machine.kernel(load=False, spec="python3")
    assert kernel.ok("x = 1").text == ""
    assert kernel.ok("%gpu_history --json").json()[0]["execution_count"] == 1
    assert kernel.ok("%load_ext nbgpu").stdout.startswith("nbgpu: growth on")


def test_terminal_ipython_gets_clean_text(machine):
    typed = f"%load_ext nbgpu\n%gpu_status\n{IMPORT_HOLD}\nhold(100_000)\n%gpu_history\n%gpu_watch\n%gpu_restart\n"
    done = machine.run(sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", input=typed)
    assert "RTX 3070 (simulated)" in done.stdout
    assert "gpu_oom" in done.stdout
    assert "nbgpu status --watch" in done.stdout
    assert "Only a Jupyter kernel can be restarted" in done.stderr
    assert not any(noise in done.stdout for noise in ("<div", "<IPython", "could not"))
