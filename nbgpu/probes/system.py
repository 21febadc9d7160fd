"""The one seam for calls that only Linux or POSIX has. Elsewhere each gives None, or its stated fallback."""

from __future__ import annotations

import functools
import os
import sys
from typing import Callable

# The inode of the first PID namespace is a constant of Linux, PROC_PID_INIT_INO.
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_CHUNK = 1 << 16
_LONGEST_LINE = 128


def read_bytes(path: str | os.PathLike[str], is_enough: Callable[[bytes], bool] | None = None) -> bytes | None:
    """A file of /proc or /sys, at a third of the cost of `open`. None if it is absent or refused.

    Linux works much of such a file out anew for each read, even the one that finds its end.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = [os.read(descriptor, _CHUNK)]
            if is_enough and is_enough(chunks[0]):
                return chunks[0]
            while chunks[-1]:
                chunks.append(os.read(descriptor, _CHUNK))
            return b"".join(chunks)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_line(path: str) -> bytes:
    """A file that is one short line, or nothing."""
    return read_bytes(path, _ends_a_line) or b""


def _ends_a_line(content: bytes) -> bool:
    return content.endswith(b"\n")


def read_text(path: str | os.PathLike[str]) -> str | None:
    content = read_bytes(path)
    return None if content is None else os.fsdecode(content)


def read_number(path: str) -> int | None:
    text = read_line(path).strip()
    return int(text) if text.isdigit() else None


def read_figures(path: str | os.PathLike[str], *names: str) -> dict[str, int]:
    """Those of `names` that a file of `name number` or `Name: number kB` lines has. Sizes come back in bytes.

    Such files have up to 200 lines and are read with every cell, so only the wanted ones are parsed.
    """
    figures: dict[str, int] = {}

    def take(content: bytes) -> bool:
        text = f"\n{content.decode('latin-1')}".replace(":", " ")
        for name in names:
            start = text.find(f"\n{name} ")
            words = text[start : start + _LONGEST_LINE].split("\n")[1].split()[1:] if start >= 0 else []
            if words and words[0].isdecimal():
                figures[name] = int(words[0]) * (1024 if words[-1] == "kB" else 1)
        return len(figures) == len(names) and _ends_a_line(content)

    content = read_bytes(path, take)
    if content and not (len(figures) == len(names) and _ends_a_line(content)):
        take(content)
    return figures


@functools.lru_cache(maxsize=None)
def has_proc() -> bool:
    return sys.platform == "linux" and read_bytes("/proc/self/stat") is not None


@functools.lru_cache(maxsize=None)
def boot_id() -> str | None:
    return (read_text("/proc/sys/kernel/random/boot_id") or "").strip() or None


def hostname() -> str:
    if hasattr(os, "uname"):
        return os.uname().nodename
    import socket

    return socket.gethostname()


def user_id() -> int | None:
    return os.getuid() if hasattr(os, "getuid") else None


@functools.lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    try:
        import pwd

        return pwd.getpwuid(uid).pw_name
    except (ImportError, KeyError):
        return str(uid)


def in_own_pid_namespace(root: str | os.PathLike[str] = "") -> bool:
    """Whether pids here differ from the machine's, as in a container."""
    try:
        return has_proc() and os.readlink(f"{root}/proc/self/ns/pid") != _FIRST_PID_NAMESPACE
    except OSError:
        return False


def pid_exists(pid: int) -> bool | None:
    """Also sees processes that /proc hides (`hidepid`). On Windows signal 0 is Ctrl-C, so the answer is None."""
    if not hasattr(os, "killpg"):
        return None
    try:
        if pid > 0:
            os.kill(pid, 0)
    except PermissionError:
        pass
    except (OSError, OverflowError):
        return False
    return pid > 0


def process_group(pid: int) -> int | None:
    try:
        return os.getpgid(pid) if hasattr(os, "getpgid") else None
    except OSError:
        return None


def has_children() -> bool | None:
    """Whether this process has any child, in one call that reaps none."""
    if not hasattr(os, "waitid"):
        return None
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def is_library_loaded(name: str) -> bool | None:
    """Whether this process has loaded a shared library, without loading it."""
    if not hasattr(os, "RTLD_NOLOAD"):
        return None
    import ctypes

    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def file_system_use(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Total and used bytes."""
    if not hasattr(os, "statvfs"):
        return None
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    return status.f_blocks * status.f_frsize, (status.f_blocks - status.f_bfree) * status.f_frsize


def handles_signal(number: int) -> bool | None:
    """Whether this process has a handler for a signal. Unlike `signal.getsignal` it sees those of native code."""
    caught = (read_text("/proc/self/status") or "").partition("\nSigCgt:")[2].split()
    return bool(int(caught[0], 16) >> (number - 1) & 1) if caught else None


def after_fork_in_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def exit_descriptor(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends. Linux has them since 5.3."""
    try:
        return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else None
    except OSError:
        return None


def open_stderr_pipe(pid: int, other_than: int) -> int | None:
    """A non-blocking reader on the pipe that is the process's stderr, unless that is no pipe or has that inode."""
    path = f"/proc/{pid}/fd/2"
    try:
        target = os.readlink(path) if has_proc() else ""
        if target.startswith("pipe:") and target != f"pipe:[{other_than}]":
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        pass
    return None


def cwd() -> str | None:
    """None once the folder has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return None
