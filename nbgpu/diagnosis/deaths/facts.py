"""What is known of a death, and how it is shown."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field

from nbgpu.diagnosis.situation import Situation
from nbgpu.diagnosis.text.lines import without_colour
from nbgpu.model import Cell, Evidence, Host, OomEvidence
from nbgpu.units import format_bytes

SHOWN_LINES = 12
LONGEST_LINE = 400

#: faulthandler's headings, from Modules/faulthandler.c.
_FATAL_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_FATAL_HEADING = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
#: `Py_FatalError` follows its one line with every thread's stack.
_STACK_DUMP = re.compile(r"(?ms)^(Fatal Python error: [^\n]*\n).*")
_CELL_FILE = re.compile(r"<ipython-input-|ipykernel_\d+[/\\]\d+\.py$")


@dataclass(frozen=True)
class Death:
    """With neither `signal` nor `exit_code`, nothing saw how it ended."""

    situation: Situation
    #: What died, to begin a sentence.
    subject: str = "The kernel"
    signal: str | None = None
    exit_code: int | None = None
    cell: Cell | None = None
    was_idle: bool = False
    stderr: str = ""
    #: What faulthandler wrote.
    fault: str = ""
    ram_bytes: int | None = None
    #: How many processes `ram_bytes` sums, where that is known.
    process_count: int | None = None
    gpu_bytes: int | None = None
    oom: OomEvidence = field(default_factory=OomEvidence)
    machine_restarted: bool = False
    on_another_machine: bool = False
    #: What Python code wrote to `sys.stderr`. It is shown, and no verdict rests on it.
    printed: str = ""

    @property
    def host(self) -> Host:
        return self.situation.snapshot.host

    @property
    def had_workers(self) -> bool:
        """More than a launcher and its one child."""
        return (self.process_count or 0) > 2

    @property
    def during(self) -> str:
        return f" while running cell {self.cell.execution_count}" if self.cell and self.cell.execution_count else ""


def signal_of(returncode: int | None) -> str | None:
    """Shells and launchers report their child's signal N as the status 128 + N."""
    if returncode is None or 0 <= returncode <= 128:
        return None
    try:
        return signal.Signals(-returncode if returncode < 0 else returncode - 128).name
    except ValueError:
        return f"signal {-returncode}" if returncode < 0 else None


def signal_in(fault: str) -> str | None:
    """A stack under no heading is the one that `LastWords` has written at SIGTERM."""
    headings = _FATAL_HEADING.findall(fault)
    if headings:
        return _FATAL_SIGNALS.get(headings[-1].strip())
    return "SIGTERM" if "(most recent call first)" in fault else None


def last_lines(text: str, count: int = SHOWN_LINES) -> list[str]:
    """As a terminal would have left them: a progress bar counts once."""
    lines = (line.rstrip().rpartition("\r")[2] for line in without_colour(text).split("\n"))
    return [line for line in lines if line.strip()][-count:]


def circumstances(death: Death) -> tuple[Evidence, ...]:
    rows = (_ending(death), _cell(death), _place(death.fault), _stderr(death), _ram(death), _gpu(death))
    return tuple(row for row in rows if row is not None)


def _ending(death: Death) -> Evidence:
    if death.signal is None and death.exit_code is not None:
        return Evidence("Exit status", str(death.exit_code))
    if death.signal is None:
        return Evidence("Signal", "unknown, as nbgpu's server extension was not there to see it")
    number = getattr(signal, death.signal, None)
    return Evidence("Signal", f"{death.signal} ({int(number)})" if number else death.signal)


def _cell(death: Death) -> Evidence | None:
    if death.cell is None:
        return Evidence("Running cell", "none; the kernel was idle") if death.was_idle else None
    count = death.cell.execution_count
    return Evidence(f"Running cell {count}" if count else "Running cell", death.cell.first_lines, verbatim=True)


def _place(fault: str) -> Evidence | None:
    """The innermost Python frame, and the line of notebook code that led there."""
    frames = _FRAME.findall(fault) if _FATAL_HEADING.search(fault) else []
    if not frames:
        return None
    places = []
    if not _CELL_FILE.search(frames[0][0]):
        path, line, function = frames[0]
        places.append(f"{function} ({'/'.join(path.split('/')[-2:])}, line {line})")
    for _, line, function in [frame for frame in frames if _CELL_FILE.search(frame[0])][:1]:
        places.append(f"line {line} of the cell" + ("" if function.startswith("<") else f" that defines {function}"))
    return Evidence("Python was at", ", called from ".join(places))


def _stderr(death: Death) -> Evidence | None:
    if not death.situation.in_kernel:  # a command's output is on the screen already
        return None
    native = last_lines(_STACK_DUMP.sub(r"\1", death.stderr))
    lines = [*last_lines(death.printed), *native][-SHOWN_LINES:]
    lines = [line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + "..." for line in lines]
    if lines:
        return Evidence("Last output", "\n".join(lines), verbatim=True)
    # ipykernel reads stderr in a thread, which can take a last line to its grave.
    if death.signal == "SIGABRT" and death.cell is None and not death.was_idle:
        return Evidence("No last output", "a line written just before an abort is kept only after %load_ext nbgpu")
    return None


def _ram(death: Death) -> Evidence:
    text = format_bytes(death.ram_bytes)
    if death.ram_bytes is not None and (death.process_count or 0) > 1:
        text += f" summed over {death.process_count} processes"
    room = min(filter(None, (death.oom.limit_bytes, death.host.total_bytes)), default=None)
    if death.ram_bytes is not None and room:
        text += f", out of {format_bytes(room)}"
    return Evidence("RAM just before", text)


def _gpu(death: Death) -> Evidence | None:
    if death.gpu_bytes is None and not death.situation.snapshot.devices:
        return None
    return Evidence("GPU memory just before", format_bytes(death.gpu_bytes))
