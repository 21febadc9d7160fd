"""`%load_ext nbgpu` and `%unload_ext nbgpu`."""

from __future__ import annotations

import contextlib
from typing import Any

from nbgpu.kernel import greeting
from nbgpu.kernel.registration import add_magics
from nbgpu.kernel.session import Session
from nbgpu.runtime.process import Runtime


def load(shell: Any, was_asked: bool = True) -> Session:
    session, restart_report = Runtime.current, None
    if not isinstance(session, Session):
        unload()  # a script that has used the Python API may go on to embed IPython
        session = Session(shell)
        with session.voice.contain_faults("read what the last kernel left"):
            restart_report = greeting.restart_report(session.run)
        session.start(shell.config.get("Nbgpu"))
        with session.voice.contain_faults("watch cells"):
            session.undo.callback(session.cells.stop)
            session.cells.start()
        add_magics(session)
        with session.voice.contain_faults("arrange to park"):
            session.park_by_default()
    voice = session.voice
    with voice.contain_faults("look at the GPUs"), voice.answering() if was_asked else contextlib.nullcontext():
        greeting.greet(shell, session.run, session.configuration, session.frameworks, restart_report)
    return session


def unload() -> None:
    if Runtime.current is not None:
        Runtime.current.stop()
