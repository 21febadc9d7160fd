"""Raw facts about processes: from /proc where there is one, and from psutil elsewhere.

/proc is read directly because a kernel should not pay for importing psutil, and because psutil finds a process's
children by walking the whole table. Whatever is gone or refused is None, or empty.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Callable, NamedTuple, TypeVar

from nbgpu.probes import system

if TYPE_CHECKING:
    import psutil

T = TypeVar("T")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_SIGHUP_BIT = 1


class Entry(NamedTuple):
    pid: int
    parent: int
    name: str
    started: float
    #: It has exited, and only waits to be reaped.
    ended: bool
    ignores_hangup: bool = False
    #: It still shares its parent's pages.
    is_fork: bool = False


class Owner(NamedTuple):
    name: str
    is_this_user: bool


class Resident(NamedTuple):
    total_bytes: int
    #: Backed by no file: the part that a fork shares with its parent and is charged for as well.
    anonymous_bytes: int = 0


class ProcTable:
    def entry(self, pid: int) -> Entry | None:
        # The name may hold spaces and brackets. Field N of proc(5) is then fields[N - 3].
        head, _, tail = system.read_line(f"/proc/{pid}/stat").rpartition(b")")
        fields = tail.split()
        if len(fields) < 31:
            return None
        return Entry(
            pid,
            parent=int(fields[1]),
            name=os.fsdecode(head.partition(b"(")[2]),
            started=int(fields[19]),
            # The first thread turns zombie while the others are still closing files, the GPU's among them.
            ended=fields[0] in (b"Z", b"X") and int(fields[17]) <= 1,
            ignores_hangup=bool(int(fields[30]) & _SIGHUP_BIT),
            is_fork=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        )

    def parents(self) -> dict[int, int]:
        return {entry.pid: entry.parent for entry in map(self.entry, self.pids()) if entry}

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]

    def children(self, pid: int) -> list[int] | None:
        """None where only a walk of the whole table can tell."""
        if not _lists_children():
            return None
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return []
        lists = (system.read_bytes(f"/proc/{pid}/task/{thread}/children") or b"" for thread in threads)
        return [int(child) for children in lists for child in children.split()]

    def resident(self, pid: int) -> Resident | None:
        page = os.sysconf("SC_PAGE_SIZE")
        sizes = [int(pages) * page for pages in system.read_line(f"/proc/{pid}/statm").split()[:3]]
        return Resident(sizes[1], sizes[1] - sizes[2]) if sizes else None

    def owner(self, pid: int) -> Owner | None:
        # The folder's owner would be cheaper, but is root for any process that cannot dump core.
        words = (system.read_bytes(f"/proc/{pid}/status") or b"").partition(b"\nUid:")[2].split(None, 1)
        return Owner(system.user_name(int(words[0])), int(words[0]) == system.user_id()) if words else None

    def environment(self, pid: int) -> dict[str, str]:
        pairs = (item.partition("=") for item in (system.read_text(f"/proc/{pid}/environ") or "").split("\0"))
        return {name: value for name, equals, value in pairs if equals}

    def command(self, pid: int) -> list[str]:
        return [word for word in (system.read_text(f"/proc/{pid}/cmdline") or "").split("\0") if word]


class PsutilTable:
    def entry(self, pid: int) -> Entry | None:
        return _ask(pid, lambda it: Entry(pid, it.ppid(), it.name(), it.create_time(), it.status() == "zombie"))

    def parents(self) -> dict[int, int]:
        with contextlib.suppress(ImportError, OSError, IndexError):
            import psutil

            # On Windows each `ppid()` lists every process, and only this private call does so once for all.
            all_at_once = getattr(psutil, "_ppid_map", None)
            if all_at_once:
                return dict(all_at_once())
            return {it.pid: it.info["ppid"] for it in psutil.process_iter(["ppid"])}
        return {}

    def pids(self) -> list[int]:
        return list(self.parents())

    def children(self, pid: int) -> list[int] | None:
        return None

    def resident(self, pid: int) -> Resident | None:
        return _ask(pid, lambda it: Resident(it.memory_info().rss))

    def owner(self, pid: int) -> Owner | None:
        name = _ask(pid, lambda it: it.username())
        return None if name is None else Owner(name, name == _ask(os.getpid(), lambda it: it.username()))

    def environment(self, pid: int) -> dict[str, str]:
        return _ask(pid, lambda it: dict(it.environ())) or {}

    def command(self, pid: int) -> list[str]:
        return _ask(pid, lambda it: it.cmdline()) or []


def table() -> ProcTable | PsutilTable:
    return ProcTable() if system.has_proc() else PsutilTable()


@functools.lru_cache(maxsize=None)
def _lists_children() -> bool:
    """Linux has these files only when built with CONFIG_PROC_CHILDREN."""
    return system.read_bytes(f"/proc/self/task/{os.getpid()}/children") is not None


def _ask(pid: int, question: Callable[[psutil.Process], T]) -> T | None:
    try:
        import psutil
    except (ImportError, OSError):
        return None
    try:
        return question(psutil.Process(pid))
    except (psutil.Error, OSError, ValueError, OverflowError):
        return None
