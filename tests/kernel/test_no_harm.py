"""Odd but legal things that a cell may do, and that nbgpu must not trip over."""

import pytest

from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

#: Raises KeyboardInterrupt, as a signal would, before the nth of the distinct lines that guard and measure a cell.
INTERRUPTER = """
import nbgpu, sys, threading, time
FILES = ("cells/hooks.py", "memory/usage.py", "guard/guard.py", "nbgpu/api.py", "controls.py", "core/events.py")
def interrupt_at(nth):
    global landed
    seen, landed = set(), None
    def trace(frame, event, argument):
        global landed
        if not frame.f_code.co_filename.endswith(FILES) or "execute" in str(frame.f_locals.get("event")):
            return None
        if get_ipython().parent_header["content"]["silent"]:
            return None
        seen.add((frame.f_code.co_filename, frame.f_lineno))
        if len(seen) == nth:
            landed = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        return trace
    sys.settrace(trace)
def busy_threads():
    frames = sys._current_frames()
    ours = [thread for thread in threading.enumerate() if thread.name in ("nbgpu-sampler", "nbgpu-ram-watch")]
    return [thread.name for thread in ours if thread.ident in frames and frames[thread.ident].f_code.co_name != "_park"]
"""


@pytest.fixture(scope="module", params=[None, "tf1"], ids=["current", "python3.7"])
def kernel(request, shared_machine):
    kernel = shared_machine.kernel(request.param)
    kernel.ok(f"{IMPORT_HOLD}; import contextlib, io, threading, nbgpu")
    yield kernel
    kernel.close()


def claims(machine):
    return list(machine.runtime.glob("nbgpu/claims/*"))


def test_a_notice_goes_to_the_notebook_and_not_into_a_swapped_stdout(kernel):
    result = kernel.ok("%%gpu_guard\nstock, sys.stdout = sys.stdout, io.StringIO()")
    kernel.ok("mine, sys.stdout = sys.stdout, stock")
    assert kernel.eval("mine.getvalue()") == ""
    assert "(peak" in result.stdout


def test_a_closed_stdout_costs_no_notice_and_fails_nothing(kernel):
    block = "with nbgpu.guard(need='1GB', wait='0s'): pass"
    closed = "closed = io.StringIO(); closed.close(); import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    result = kernel.run(f"{closed}\nwith contextlib.redirect_stdout(closed):\n    {block}")
    kernel.ok("del os.environ['CUDA_VISIBLE_DEVICES']")
    assert (result.status, "no GPU to check" in result.stdout) == ("ok", True)


def test_the_answer_of_a_magic_can_be_captured(kernel):
    assert kernel.ok("%%capture captured\n%gpu_config --growth\n%gpu_status").text == ""
    assert kernel.eval("[captured.stdout[:16], len(captured.outputs)]") == ["nbgpu: growth on", 1]


def test_a_greeting_is_captured_only_where_it_was_asked_for(machine):
    assert machine.kernel(load=False).ok("%%capture\n%load_ext nbgpu").text == ""
    kernel = machine.kernel(load=False)
    assert "growth on" in kernel.ok("%%capture captured\nimport nbgpu; freed = nbgpu.free()").stdout
    assert kernel.eval("captured.stdout") == ""
    assert kernel.ok("%unload_ext nbgpu").text == ""


@pytest.mark.parametrize(
    "cell",
    [
        "class MyExceptionGroup(Exception): pass\nraise MyExceptionGroup('no')",
        "class MyExceptionGroup(Exception): exceptions = 3\nraise MyExceptionGroup('no')",
        "class MyExceptionGroup(Exception): exceptions = ['text', None]\nraise MyExceptionGroup('no')",
    ],
    ids=range(3),
)
def test_a_class_that_is_only_named_like_a_group_is_an_ordinary_error(kernel, cell):
    result = kernel.run(cell)
    assert (result.errors[0]["ename"], result.stdout, result.displays) == ("MyExceptionGroup", "", [])


def test_an_oom_is_found_in_a_group_of_any_name(machine):
    cell = "class Several(ExceptionGroup): pass\nraise Several('tasks', [RuntimeError('CUDA out of memory.')])"
    assert machine.kernel().run(cell).finding["kind"] == "gpu_oom"


@pytest.mark.parametrize("options", ["", "--shrink batch"])
@pytest.mark.parametrize("failure", ["1 / 0", "hold(100_000)"])
def test_a_guarded_cell_that_shows_the_error_it_caught_passes(kernel, options, failure):
    kernel.ok("batch = 8")
    result = kernel.ok(f"%%gpu_guard {options}\ntry: {failure}\nexcept Exception: get_ipython().showtraceback()\n42")
    assert (len(result.errors), result.value, kernel.eval("batch")) == (1, "42", 8)
    assert not kernel.ok("%gpu_history --json").json()[-2]["failed"]


def test_a_guard_that_is_refused_in_a_thread_keeps_no_claim(kernel, shared_machine):
    kernel.ok(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def work():\n"
        "    with nbgpu.guard(need='1GB', ram='auto'): pass\n"
        "refusal = ThreadPoolExecutor().submit(work).exception()"
    )
    assert "only in the main thread" in kernel.eval("str(refusal)")
    assert claims(shared_machine) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    ["%%gpu_guard --need 1GB --ram auto\n1 / 0", "with nbgpu.guard(need='1GB', ram='auto'): 1 / 0"],
    ids=["cell", "block"],
)
def test_wherever_an_interrupt_lands_nothing_is_left_running(machine, cell):
    kernel = machine.kernel()
    kernel.ok(INTERRUPTER + "%xmode minimal")
    kernel.run(cell)

    def unseen(code):
        """IPython runs no cell hooks around a silent request, so this tidies nothing up."""
        return kernel.ok(f"sys.settrace(None); print(__import__('json').dumps({code}))", silent=True).json()

    for nth in range(1, 1000):
        kernel.ok(f"interrupt_at({nth})", silent=True)
        kernel.send(cell)  # an interrupt between IPython's hooks leaves the request without a reply
        landed = unseen("landed")
        if landed is None:
            break
        wait_for(lambda: not unseen("busy_threads()"), f"the threads to rest after an interrupt at {landed}", 20)
        if "events.py" not in landed:
            assert claims(machine) == [], landed
        assert "(peak" in kernel.ok("%%gpu_guard\npass").stdout, landed
        assert claims(machine) == [], landed
    assert 100 < nth < 999


def test_the_spec_of_a_framework_is_like_any_other(machine):
    (machine.work / "cupy.py").write_text("answer = 42")
    kernel = machine.kernel()
    result = kernel.ok(
        "import copy, importlib.machinery, importlib.util, pickle, types\n"
        "spec = importlib.util.find_spec('cupy')\n"
        "stock = importlib.machinery.PathFinder.find_spec('cupy').loader\n"
        "for clone in (copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), lambda it: it):\n"
        "    assert clone(spec.loader) == clone(spec).loader == stock\n"
        "assert isinstance(spec.loader, type(stock)) and spec.loader in {stock} and 'nbgpu' not in repr(spec)\n"
        "for module in (importlib.util.module_from_spec(spec), types.ModuleType('cupy')):\n"
        "    spec.loader.exec_module(module)\n"
        "    assert module.answer == 42"
    )
    assert result.text == ""
