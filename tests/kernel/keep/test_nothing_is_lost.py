"""The ways in which a variable could be lost: refusals, failures, kills, newer variables and older stashes."""

import json
import os
import stat
import tempfile
from pathlib import Path

import pytest

from support.keeping import IMPORTS, age, defined, notebook, refused, restart, stashes


@pytest.mark.parametrize(
    "value",
    [
        "{'lock': threading.Lock(), 'weights': [np.ones(3)]}",
        "type('Model', (), {'fit': None, 'predict': None, 'lock': threading.Lock()})()",
        "[*range(5000), threading.Lock()]",
        "{'loss': [0.9, 0.5, 0.4], 'lock': threading.Lock()}",
    ],
    ids=["array", "model", "long list", "history of losses"],
)
def test_work_that_cannot_be_kept_stops_the_restart_unless_it_is_forced(kernel, shared_machine, value):
    kernel.ok(f"work = {value}; other = [1]")
    said = refused(kernel, "%gpu_restart --keep")
    assert "work (holds a lock)" in said
    assert "--force" in said
    assert stashes(shared_machine) == []

    assert "Left behind: work" in kernel.ok("%gpu_keep --force").stdout
    kernel.ok("%reset -f\n%gpu_restore")
    assert defined(kernel, "work", "other") == ["other"]


def test_a_structure_too_deep_for_pickle_stops_the_restart(kernel):
    kernel.ok("chain = None\nfor step in range(20_000): chain = [chain]")
    assert "chain (nested more deeply" in refused(kernel, "%gpu_restart --keep")


def test_machinery_is_called_by_its_name_and_stops_nothing(kernel):
    kernel.ok(
        "import concurrent.futures, ipywidgets, sqlite3\n"
        "slider, pool, db = ipywidgets.FloatSlider(), concurrent.futures.ThreadPoolExecutor(), sqlite3.connect('')"
    )
    assert "slider (a widget); pool (a pool of workers); db (a database connection)." in kernel.ok("%gpu_keep").stdout


def test_what_a_cell_changed_in_the_users_own_module_is_kept_by_value(kernel, shared_machine):
    (shared_machine.work / "my_settings.py").write_text("options = {'epochs': 1}")
    kernel.ok("from my_settings import options\noptions['epochs'] = 50\n%gpu_keep\noptions.clear()\n%reset -f")
    kernel.ok("%gpu_restore")
    assert kernel.eval("options") == {"epochs": 50}


def test_a_named_variable_must_exist_and_be_keepable(kernel, shared_machine):
    kernel.ok("data = [1]; lock = threading.Lock()")
    assert "no variable 'dta'" in refused(kernel, "%gpu_restart --keep dta --force")
    assert "lock (a lock)" in refused(kernel, "%gpu_restart --keep data lock")
    assert stashes(shared_machine) == []


def test_named_variables_bring_the_definitions_that_they_use_and_no_other_data(kernel, shared_machine):
    kernel.ok(
        "WIDTH = 3; big = np.ones(1_000_000); head = big[:2]; unused = 1\n"
        "def zeros(): return np.zeros(WIDTH)\n"
        "class Net:\n    def run(self): return zeros()\n    def train(self): return big\n"
        "net = Net()"
    )
    assert "not kept: big, unused" in kernel.ok("%gpu_keep net, head").stdout
    assert (stashes(shared_machine)[0] / "blocks").stat().st_size == 16
    kernel.ok("%reset -f\n%gpu_restore")
    assert kernel.eval("[net.run().tolist(), head.tolist()]") == [[0, 0, 0], [1, 1]]
    assert defined(kernel, "big", "unused") == []


def test_an_object_that_pickles_as_a_bare_name_is_reported_before_the_restart(kernel):
    kernel.ok("class Only:\n    def __reduce__(self): return 'only'\nonly = Only()")
    assert "Left behind: only" in kernel.ok("%gpu_keep").stdout


def test_data_that_fails_while_it_is_written_stops_the_restart_unless_it_is_forced(kernel, shared_machine):
    kernel.ok("first = np.ones(3); broken = [np.zeros(9), Tripwire('fail saving')]; last = [first, np.arange(3)]")
    assert "device-side assert" in refused(kernel, "%gpu_restart --keep")
    assert stashes(shared_machine) == []

    assert "Left behind: broken" in kernel.ok("%gpu_keep --force").stdout
    kernel.ok("%reset -f\n%gpu_restore")
    assert kernel.eval("[last[0] is first, last[1].tolist()]") == [True, [0, 1, 2]]


def test_too_little_disk_is_found_before_anything_is_written(kernel, shared_machine):
    kernel.ok("huge = [np.broadcast_to(np.zeros(1, 'u1'), (1 << 50,))]")
    assert "takes 1.0 PiB" in refused(kernel, "%gpu_restart --keep")
    assert stashes(shared_machine) == []


def test_a_disk_that_fails_half_way_stops_the_restart_even_if_it_is_forced(kernel, shared_machine):
    kernel.ok("import resource; data = np.ones(1 << 20); resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, -1))")
    said = refused(kernel, "%gpu_restart --keep --force")
    kernel.ok("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert "File too large" in said
    assert stashes(shared_machine) == []


def test_an_interrupted_save_leaves_nothing_and_the_kernel_as_it_was(kernel, shared_machine):
    kernel.ok("wire = Tripwire('interrupt saving')")
    assert kernel.run("%gpu_restart --keep").errors[0]["ename"] == "KeyboardInterrupt"
    assert stashes(shared_machine) == []
    assert kernel.eval("__import__('__main__').wire is wire")


def test_large_arrays_show_progress_and_are_not_copied_in_ram(kernel):
    kernel.ok("data = np.ones(256 << 20, 'u1'); strided = [data[::2]]")
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) >> 10"
    before = kernel.eval(peak)
    assert "\rnbgpu: Saving 384 MiB of 384 MiB" in kernel.ok("%gpu_keep").stdout
    assert kernel.eval(peak) - before < 32


def test_a_variable_that_fails_to_load_takes_no_other_and_can_be_tried_again(kernel, shared_machine):
    kernel.ok("config = {'data': np.arange(3)}; trainer = [config, Tripwire('fail loading')]; after = [config]")
    kernel.ok("config = globals().pop('config')\n%gpu_keep\n%reset -f")  # what fails now comes before what it holds
    (shared_machine.work / "armed").touch()
    assert "Could not be loaded: trainer (ValueError: not today)" in kernel.ok("%gpu_restore").stdout
    assert kernel.eval("[after[0] is config, config['data'].tolist()]") == [True, [0, 1, 2]]
    assert len(stashes(shared_machine)) == 1

    (shared_machine.work / "armed").unlink()
    assert "Restored 1 variable" in kernel.ok("%gpu_restore").stdout
    assert kernel.eval("trainer[0] is config")
    assert stashes(shared_machine) == []


def test_a_newer_variable_is_replaced_only_on_request(kernel, shared_machine):
    kernel.ok("SIZE = 3; rate = 1; data = [1]; other = [2]\n%gpu_keep\n%reset -f")
    kernel.ok(IMPORTS + "SIZE = 3; rate = 1.0; data = ['newer']")
    assert "a newer variable has the name: rate, data." in kernel.ok("%gpu_restore").stdout
    assert kernel.eval("[data, other]") == [["newer"], [2]]

    assert "Replaced: data." in kernel.ok("other.append(3)\n%gpu_restore data --force").stdout
    assert kernel.eval("[data, other, repr(rate)]") == [[1], [2, 3], "1.0"]
    kernel.ok("%gpu_restore --discard rate")
    assert len(stashes(shared_machine)) == 1
    kernel.ok("%gpu_restore --discard")
    assert stashes(shared_machine) == []


def test_one_variable_can_be_restored_and_the_rest_stay(kernel):
    kernel.ok("small = [1]; large = [2]\n%gpu_keep\n%reset -f")
    assert "'lrge' is not kept" in refused(kernel, "%gpu_restore lrge")
    assert "Still on disk for 7 days: large" in kernel.ok("%gpu_restore small").stdout
    assert defined(kernel, "small", "large", "np") == ["small", "np"]


def test_saving_again_replaces_what_this_kernel_saved_and_nothing_more(kernel, shared_machine):
    kernel.ok("step = [1]\n%gpu_keep\nstep = [2]; parked = [3]\n%gpu_keep")
    assert len(stashes(shared_machine)) == 1
    said = kernel.ok("del parked; step = [4]\n%gpu_keep\n%reset -f\n%gpu_restore").stdout
    assert defined(kernel, "step", "parked") == ["step"]
    kernel.ok(said[said.rindex("%gpu_restore") :])
    assert kernel.eval("[step, parked]") == [[4], [3]]
    assert stashes(shared_machine) == []


def test_a_stash_that_was_never_restored_outlives_a_new_save(kernel, shared_machine):
    kernel.ok("result = ['a day of work']; only_old = [1]\n%gpu_keep")
    restart(kernel)
    kernel.ok("result = []\n%gpu_keep\n%reset -f")
    said = kernel.ok("%gpu_restore --force").stdout
    assert kernel.eval("[result, only_old]") == [[], [1]]

    advice = next(line for line in said.splitlines() if "--from" in line)
    kernel.ok(advice[advice.index("%gpu_restore") : advice.index(" replaces")])
    assert kernel.eval("result") == ["a day of work"]
    assert stashes(shared_machine) == []


def test_a_kill_while_saving_leaves_the_finished_stash_and_no_half_one_in_use(kernel, shared_machine):
    kernel.ok("data = np.arange(3)\n%gpu_keep")
    assert kernel.run("data = np.zeros(1 << 20); wire = Tripwire('die saving')\n%gpu_keep").status == "died"
    assert [path.suffix for path in stashes(shared_machine)] == ["", ".partial"]
    restart(kernel)
    kernel.ok("%gpu_restore")
    assert kernel.eval("data.tolist()") == [0, 1, 2]
    assert stashes(shared_machine) == []


def test_a_kill_while_restoring_loses_nothing(kernel, shared_machine):
    kernel.ok("first = np.arange(3); wire = Tripwire('die loading'); last = [1]\n%gpu_keep\n%reset -f")
    (shared_machine.work / "armed").touch()
    assert kernel.run("%gpu_restore").status == "died"
    (shared_machine.work / "armed").unlink()
    restart(kernel)
    kernel.ok("%gpu_restore")
    assert kernel.eval("[first.tolist(), wire.action, last]") == [[0, 1, 2], "die loading", [1]]


def test_damage_is_never_taken_for_data(kernel, shared_machine):
    kernel.ok("hurt = np.zeros(100); whole = np.arange(3)\n%gpu_keep\n%reset -f")
    with open(stashes(shared_machine)[0] / "blocks", "r+b") as blocks:
        blocks.write(b"\1")
    assert "hurt (its data on disk is damaged)" in kernel.ok("%gpu_restore").stdout
    assert defined(kernel, "hurt", "whole") == ["whole"]


@pytest.mark.parametrize("part", ["..", ".", "manifest.json", "pickles", "blocks"])
def test_a_stash_is_private_and_is_not_loaded_if_another_user_could_have_written_it(kernel, shared_machine, part):
    kernel.ok("data = [1]\n%gpu_keep\n%reset -f")
    path = stashes(shared_machine)[0] / part
    assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    path.chmod(path.stat().st_mode | stat.S_IWGRP)
    assert "another user could have written it" in refused(kernel, "%gpu_restore")
    assert defined(kernel, "data") == []


@pytest.mark.parametrize(("manifest", "reason"), [('{"version": 3}', "a newer nbgpu"), ('{"vers', "damaged")])
def test_a_stash_that_cannot_be_read_is_left_for_a_release_that_can(kernel, shared_machine, manifest, reason):
    kernel.ok("data = [1]\n%gpu_keep\n%reset -f")
    (stashes(shared_machine)[0] / "manifest.json").write_text(manifest)
    assert reason in refused(kernel, "%gpu_restore")
    kernel.ok("data = [2]\n%gpu_keep")
    assert len(stashes(shared_machine)) == 2


def test_a_stash_lasts_seven_days(kernel, shared_machine):
    kernel.ok("data = [1]\n%gpu_keep")
    age(stashes(shared_machine)[0], days=6.9)
    assert "this notebook" in kernel.ok("%gpu_restore --list").stdout
    age(stashes(shared_machine)[0], days=0.2)
    assert "Nothing is kept" in kernel.ok("%gpu_restore").stdout
    assert stashes(shared_machine) == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_stash_of_each_version_is_restored(kernel, shared_machine, version):
    kernel.ok("%gpu_keep\n%reset -f")
    folder = stashes(shared_machine)[0]
    for path in (Path(__file__).parent / f"version_{version}").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    assert json.loads((folder / "manifest.json").read_text())["version"] == version

    assert "lock (a lock)" in kernel.ok("%gpu_restore").stdout
    assert kernel.eval("[np.__name__, rate, matrix.tolist(), str(matrix.dtype), run['name']]") == [
        *("numpy", 0.5, [[0, 1, 2], [3, 4, 5]], "int32", "実験")
    ]
    assert kernel.eval("run['weights'] is matrix and runs[0] is run and bool(np.shares_memory(row, matrix))")
    if version >= 2:
        assert kernel.eval("rows == [{'step': step} for step in range(1001)]")


def test_a_stash_belongs_to_its_notebook(kernel, shared_machine):
    kernel.ok("data = [1]\n%gpu_keep")
    other = notebook(shared_machine, "elsewhere/analysis.ipynb")
    assert "Nothing is kept for this notebook" in other.ok("%gpu_restore").stdout
    stash_id = other.ok("%gpu_restore --list").stdout.split()[1].rstrip(",")
    assert "The stash stays for its own notebook" in other.ok(f"%gpu_restore --from {stash_id}").stdout
    assert other.eval("data") == [1]
    other.ok("%gpu_keep\n%gpu_restore --discard")

    reopened = notebook(shared_machine)
    reopened.ok("%gpu_restore")
    assert reopened.eval("data") == [1]


def test_a_stash_follows_a_renamed_notebook_and_a_folder_that_a_cell_chose(machine):
    kernel = notebook(machine, "Untitled.ipynb")
    kernel.ok(f"%env NBGPU_KEEP_DIR={machine.folder / 'scratch'}\ndata = [1]\n%gpu_keep")
    assert len(list(machine.folder.glob("scratch/nbgpu/kept/*"))) == 1
    kernel.manager.update_env(env={"JPY_SESSION_NAME": str(machine.work / "thesis.ipynb")})
    restart(kernel)
    kernel.ok("%gpu_restore")
    assert kernel.eval("[data, __import__('os').environ['JPY_SESSION_NAME'][-12:]]") == [[1], "thesis.ipynb"]


def test_a_stash_is_never_put_in_ram(machine):
    if not os.path.ismount("/dev/shm"):
        pytest.skip("there is no tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_ram:
        kernel = notebook(machine, env={"XDG_CACHE_HOME": in_ram})
        kernel.ok("data = [1]\n%gpu_keep")
        assert len(stashes(machine)) == 1
        assert "tmpfs" in refused(kernel, f"%env NBGPU_KEEP_DIR={in_ram}\n%gpu_restart --keep")
        assert not list(Path(in_ram).glob("nbgpu/kept/*"))
