"""The magics that only look."""

from __future__ import annotations

import dataclasses
import json
from argparse import Namespace

from nbgpu.kernel.front_end import FrontEnd, front_end
from nbgpu.kernel.magics.parsing import argument, magic
from nbgpu.kernel.session import Session
from nbgpu.model import Kind
from nbgpu.report.escape import as_block
from nbgpu.units import BadInput, parse_duration, quote


@magic("%gpu_status --json")
@argument("--json", action="store_true", help="Print the Snapshot as JSON.")
@argument("--cluster", metavar="CLIENT", help="Show every worker of the Dask client in this variable instead.")
def gpu_status(session: Session, options: Namespace) -> None:
    """Show the GPUs, who holds them, this kernel's memory, RAM and /dev/shm."""
    from nbgpu.kernel.magics import cluster
    from nbgpu.report import status

    if options.cluster is not None:
        if options.cluster not in session.shell.user_ns:
            raise BadInput(
                f"There is no variable {quote(options.cluster)}; write it like: %gpu_status --cluster client"
            )
        cluster.show_status(session.voice, session.shell.user_ns[options.cluster], options.json)
        return
    snapshot, own_id = session.snapshot(details=True), session.run.id
    if options.json:
        print(status.as_json(snapshot))
    else:
        session.voice.display(status.as_text(snapshot, own_id), status.as_html(snapshot, own_id))


@magic("%gpu_history --json")
@argument("--json", action="store_true", help="Print every cell's figures as JSON.")
def gpu_history(session: Session, options: Namespace) -> None:
    """Show how each cell changed this kernel's GPU memory and RAM, and the peak of both."""
    from nbgpu.report import history

    cells = list(session.cells.history.cells)
    if options.json:
        print(json.dumps([use.to_json() for use in cells]))
    else:
        session.voice.display(history.as_text(cells), history.as_html(cells))


@magic("%gpu_watch --pause 10m")
@argument("--pause", metavar="TIME", default="2m", help="Pause once the kernel has been idle this long (default 2m).")
@argument("--stop", action="store_true", help="Close the live view.")
def gpu_watch(session: Session, options: Namespace) -> None:
    """Show a live view of the GPUs, for front ends without the JupyterLab panel."""
    pause_seconds = parse_duration(options.pause)
    session.live_view.close()
    if options.stop:
        return
    if not session.voice.can_show_widgets():
        gpu_status(session, "")
        session.voice.say("a live view needs a notebook with ipywidgets; in a terminal, use `nbgpu status --watch`.")
        return
    from nbgpu.kernel.magics.watch import Watch

    watch = Watch(session.shell, session.run, session.cells, lambda: session.snapshot(details=True), pause_seconds)
    session.live_view.callback(watch.close)
    watch.show()


@magic("%gpu_who --json")
@argument("--json", action="store_true", help="Print one JSON object.")
def gpu_who(session: Session, options: Namespace) -> None:
    """List variables by the device memory that they hold, counting shared memory once, and draw what fills the card."""
    from nbgpu.diagnosis.room.held import tidied
    from nbgpu.runtime.memory.who import variables

    holdings = variables(session.frameworks, session.workspace, session.usage.meter)
    parts = session.explainer().held_now()
    holdings = dataclasses.replace(holdings, held=tidied(parts), parts=parts)
    session.configuration.publish()  # a cell may have set CUDA's own variable since
    print(json.dumps(holdings.to_json()) if options.json else holdings)


@magic("%%gpu_fit --vary batch_size --on 24GB", takes_cell=True)
@argument("--vary", metavar="NAME", help="Find the largest whole value of this variable that fits.")
@argument("--on", metavar="SIZE", help="Answer for an empty card of this size.")
@argument("--json", action="store_true", help="Print the Estimate as JSON.")
def gpu_fit(session: Session, options: Namespace) -> None:
    """Tell whether the cell will fit on the card, by a dry run. Its other Python does run."""
    from nbgpu.report import estimate as report
    from nbgpu.runtime.fit.estimating import estimate
    from nbgpu.runtime.fit.stand import parse_card
    from nbgpu.runtime.fit.work import CellWork

    if options.cell is None or not options.cell.strip():
        raise BadInput("Put %%gpu_fit on the first line of a cell, and the code to try below it.")
    card_bytes = None if options.on is None else parse_card(options.on)
    work = CellWork(session.workspace, options.cell, options.vary)
    try:
        found = estimate(session.premises(), work, card_bytes, varies=options.vary is not None)
    except KeyboardInterrupt:
        raise BadInput("The dry run was interrupted, and your variables are as they were.") from None
    if options.json:
        print(json.dumps(found.to_json()))
    else:
        session.voice.display(report.as_text(found), report.as_html(found))


@magic("%gpu_fix 2")
@argument("number", nargs="?", type=int, default=1, metavar="N", help="Which fix, where there are several.")
def gpu_fix(session: Session, options: Namespace) -> None:
    """Put the fix for the last failure in a new cell, to read and to run."""
    fixes = [action for action in session.explainer().last_failure().actions if action.cells]
    if not fixes:
        raise BadInput("No fix has been written; %gpu_explain shows the last failure, and what to do about it.")
    if not 1 <= options.number <= len(fixes):
        raise BadInput(f"There {'is only fix 1' if len(fixes) == 1 else f'are only fixes 1 to {len(fixes)}'}.")
    source = fixes[options.number - 1].code or ""
    session.shell.set_next_input(source)
    if front_end(session.shell) in (FrontEnd.COLAB, FrontEnd.HEADLESS):  # these make no cell of it
        print(as_block(source))


@magic("%gpu_explain")
@argument("--json", action="store_true", help="Print the Finding as JSON.")
def gpu_explain(session: Session, options: Namespace) -> None:
    """Show the last failure again, or why the previous kernel died."""
    finding = session.explainer().last_failure()
    if options.json:
        print(json.dumps(finding.to_json()))
    elif finding.kind is Kind.NONE:
        session.voice.say(finding.summary)
    else:
        session.voice.show(finding)
