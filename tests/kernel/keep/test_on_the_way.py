"""What happens between saving and restoring: the rest of the cell, a second save, a damaged file, an odd value."""

import json
from pathlib import Path

import pytest

from support.keeping import defined, notebook, refused, restart, stashes, untrue
from support.waiting import wait_for


def after_the_restart(kernel):
    wait_for(lambda: not kernel.manager.is_alive(), "the kernel to exit")
    return restart(kernel)


def test_the_rest_of_a_restarting_cell_is_not_run_and_cannot_use_up_the_stash(machine):
    kernel = notebook(machine)
    said = kernel.ok("%gpu_restart --keep\n# nothing yet").stdout
    assert "%gpu_restore" not in said + after_the_restart(kernel)

    cell = "data = [1]\n%gpu_restart --keep\n%gpu_restore --force\nopen('ran', 'w')"
    assert "the rest of this cell was not run" in refused(kernel, cell)
    after_the_restart(kernel)
    assert not (machine.work / "ran").exists()

    cell = "%gpu_restore\ntry:\n    %gpu_restart --keep\nfinally:\n    %gpu_restore --force"
    assert "nothing was restored" in refused(kernel, cell)
    after_the_restart(kernel)
    kernel.ok("%gpu_restore")
    assert kernel.eval("data") == [1]


def test_no_flipped_bit_in_a_stashs_lists_passes_for_the_truth(kernel, shared_machine):
    kernel.ok("train, test, x0, x1 = [1], [2], [3], [4]\n%gpu_keep\n%gpu_restore --discard x1\n%reset -f")
    (stash,) = stashes(shared_machine)
    for name, before in (("manifest.json", b'"part": '), ("manifest.json", b'"version": '), ("settled.json", b'"x')):
        whole = (stash / name).read_bytes()
        place = whole.rindex(before) + len(before)
        (stash / name).write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        assert "it is damaged" in refused(kernel, "%gpu_restore")
        (stash / name).write_bytes(whole)
    kernel.ok("%gpu_restore")
    assert kernel.eval("[train, test, x0]") == [[1], [2], [3]]


def test_a_version_1_manifest_that_gives_two_variables_one_value_is_refused(kernel, shared_machine):
    kernel.ok("%gpu_keep\n%reset -f")
    manifest = json.loads((Path(__file__).parent / "version_1" / "manifest.json").read_text())
    manifest["variables"][-1]["part"] = manifest["variables"][-2]["part"]
    (stashes(shared_machine)[0] / "manifest.json").write_text(json.dumps(manifest))
    assert "it is damaged" in refused(kernel, "%gpu_restore")


def test_names_that_only_look_like_ipythons_are_kept(kernel):
    kernel.ok("'an output'")
    said = kernel.ok("_2024, __best__, _i9999 = [1], [2], [3]\n%gpu_keep\n%reset -f\n%gpu_restore").stdout
    assert "): _2024, __best__, _i9999, with 3 imports." in said
    assert kernel.eval("[_2024, __best__, _i9999]") == [[1], [2], [3]]


def test_an_array_of_a_subclass_keeps_its_attributes(kernel):
    kernel.ok(
        "class Signal(np.ndarray):\n    def __array_finalize__(self, _): self.unit = None\n"
        "class Slotted(np.ndarray): __slots__ = ('unit',)\n"
        "signal, slotted, masked = np.ones(2).view(Signal), np.ones(2).view(Slotted), np.ma.array([1], mask=[1])\n"
        "signal.unit = slotted.unit = masked.unit = unit = ['V']; signal.itself = signal\n"
        "%gpu_keep\n%reset -f\n%gpu_restore"
    )
    facts = ("signal.unit is slotted.unit is masked.unit is unit", "signal.itself is signal", "signal.sum() == 2")
    assert not untrue(kernel, *facts, "masked.tolist() == [None]")


def test_an_older_value_comes_back_only_by_name(kernel, shared_machine):
    kernel.ok("state, other = {'step': 1}, [1]\n%gpu_keep\nstate.update(step=2, lock=threading.Lock())\n%gpu_keep")
    said = kernel.ok("%reset -f\n%gpu_restore").stdout
    assert "a later save found them deleted or left them behind: state." in said
    assert defined(kernel, "state", "other") == ["other"]
    assert "%gpu_restore" not in kernel.ok("%reload_ext nbgpu").stdout

    kernel.ok("%gpu_restore state")
    assert kernel.eval("state") == {"step": 1}
    assert stashes(shared_machine) == []


@pytest.mark.parametrize("obstacle", ["[np.ones(2), threading.Lock()]", "Tripwire('interrupt saving')", "None"])
def test_a_save_holds_on_to_nothing_however_it_ends(kernel, obstacle):
    kernel.ok(f"import gc, weakref; gc.disable(); data = np.ones(3); alive = [weakref.ref(data)]; other = {obstacle}")
    kernel.run("%gpu_keep data other")
    is_freed = kernel.eval("[globals().pop('data') is None, alive[0]() is None, gc.enable()][1]")
    assert is_freed


def test_a_refusal_shows_terminal_escapes_as_text(kernel):
    kernel.ok(
        "class Loud:\n    def __reduce__(self): raise ValueError('\\x1b[2J')\n"
        "globals()['a\\x1b[31m'] = [Loud(), np.ones(2)]"
    )
    said = refused(kernel, "%gpu_keep")
    assert "[31m (ValueError: " in said
    assert "\x1b" not in said


def test_constants_are_compared_whatever_their_size(kernel):
    same = "huge, inside, nan = 10**5000, (10**5000, 1), float('nan')"
    said = kernel.ok(
        f"{same}; zero, one = 0.0, (1,)\n%gpu_keep\nzero, one = -0.0, (True,)\n{same}\n%gpu_restore"
    ).stdout
    assert "a newer variable has the name: zero, one." in said


def test_long_collections_of_plain_data_keep_every_alias(kernel):
    kernel.ok(
        "def make(): return [{'step': step, 'tags': [str(step), (step, [])]} for step in range(5000)]\n"
        "rows, by_step, ring = make(), dict(enumerate(make())), list(range(3000))\n"
        "best, deep, tags = rows[1500], rows[2500]['tags'][1][1], by_step[4999]['tags']\n"
        "twice = make(); twice[4000] = twice[0]; twice[2000] = np.ones(2); ring.append(ring); both = [rows, rows]\n"
        "%gpu_keep\n%reset -f\n%gpu_restore"
    )
    assert not untrue(
        kernel,
        "rows == make() and list(by_step.items()) == list(enumerate(make()))",
        "best is rows[1500] and deep is rows[2500]['tags'][1][1] and tags is by_step[4999]['tags']",
        "twice[4000] is twice[0] and twice[2000].sum() == 2 and ring[3000] is ring and both[0] is both[1] is rows",
    )
