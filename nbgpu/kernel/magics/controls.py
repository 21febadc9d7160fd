"""The magics that change something."""

from __future__ import annotations

from argparse import Namespace

from nbgpu.kernel.front_end import tell_panel
from nbgpu.kernel.keep.shelf import Shelf
from nbgpu.kernel.magics.parsing import argument, magic
from nbgpu.kernel.session import Session
from nbgpu.runtime.memory import release
from nbgpu.units import BadInput


@magic("%gpu_config --limit 4GB --device auto")
@argument("--limit", metavar="SIZE", help="The most that a framework may take of each card: 4GB, 50%% or none.")
@argument("--device", metavar="auto|N[,N]", help="The GPUs to use; auto takes the freest, and all undoes a choice.")
@argument("--growth", action="store_const", const=True, help="Take memory as it is needed (the default).")
@argument("--no-growth", action="store_const", const=False, dest="growth", help="Let frameworks reserve the card.")
def gpu_config(session: Session, options: Namespace) -> None:
    """Set growth, limit and device, or with no arguments show what is in force and where each value came from."""
    configuration = session.configuration
    if options.limit is None and options.device is None and options.growth is None:
        print(configuration.table())
        return
    configuration.change(options.limit, options.device, options.growth)
    session.voice.say(f"{configuration.describe()}.")


@magic("%%gpu_guard --need 6GB --wait 10m")
@argument("--need", metavar="SIZE", help="Do not start unless the GPU has this much room, such as 6GB or 50%%.")
@argument("--wait", metavar="TIME", help="Wait this long for that room, or for an exclusive card, such as 10m.")
@argument("--shrink", metavar="VAR", help="On a GPU OOM, halve this variable and run the cell again.")
@argument("--ram", metavar="SIZE|auto", help="Interrupt the cell before it takes more RAM than this, or than there is.")
@argument("--debug", action="store_true", help="After an OOM, keep the failed call's frames for %%debug.")
def gpu_guard(session: Session, options: Namespace) -> None:
    """Run this cell under guard: report what it used and, after an OOM, free what the failed call holds."""
    from nbgpu.kernel.cells.shrink import check_shrinkable, free_earlier_failure
    from nbgpu.runtime.guard.guard import Guard, read_options

    running = session.cells.running
    wanted = read_options(options.need, options.wait, options.ram, options.shrink, options.debug)
    if running is not None and running.guard is not None:
        if running.guard.options != wanted:  # equal ones mean that --shrink is running the cell again
            raise BadInput("This cell is guarded twice; put all the options on one %%gpu_guard line.")
    elif running is not None:
        if wanted.shrink is not None:
            check_shrinkable(session.shell, running, wanted.shrink)
            free_earlier_failure(session.voice, session.usage, session.workspace)
        running.guard = Guard(wanted, session.run, session.measure)
        try:
            running.guard.start()
        except BaseException:
            running.guard = None
            raise


@magic("%gpu_free")
def gpu_free(session: Session, options: Namespace) -> None:
    """Give back what old tracebacks, displayed outputs and the frameworks' caches hold.

    Your variables stay. %debug has nothing to debug afterwards, and Out is empty.
    """
    print(release.free(session.frameworks, session.workspace, session.usage.meter))


@magic("%gpu_restart --keep model history")
@argument("--keep", nargs="*", metavar="VAR", help="Save these variables first, or all of them, for %%gpu_restore.")
@argument("--force", action="store_true", help="With --keep, go on even if a model or an array cannot be kept.")
def gpu_restart(session: Session, options: Namespace) -> None:
    """Restart the kernel and free its GPU memory. It does not ask first."""
    from nbgpu.kernel.restart import restart, stop_the_cell

    if not session.workspace.is_kernel():
        raise BadInput("Only a Jupyter kernel can be restarted; here, run %gpu_keep, leave IPython and start it again.")
    if options.keep is not None:
        from nbgpu.kernel.keep.saving import save

        save(session.shell, session.run, options.keep, options.force)
    has_kept = options.keep is not None and Shelf(session.shell, session.run).reminder() is not None
    restart(session.shell, session.run, session.snapshot(), session.configuration.handover(), has_kept)
    if options.keep is not None:
        stop_the_cell(session.shell)


@magic("%gpu_keep model history")
@argument("names", nargs="*", metavar="VAR", help="keep only these, with the imports and definitions they use")
@argument("--force", action="store_true", help="go on even if a model or an array cannot be kept")
def gpu_keep(session: Session, options: Namespace) -> None:
    """Save this notebook's variables to disk, so that %gpu_restore can bring them back after a restart."""
    from nbgpu.kernel.keep.saving import NeedsForce, save

    try:
        save(session.shell, session.run, options.names, options.force)
    except NeedsForce as refusal:
        # For the panel. The error's name cannot carry it: IPython gives a UsageError's subclass a traceback.
        tell_panel(session.shell, refusal="needs_force", losses=refusal.losses)
        raise


@magic("%gpu_restore model")
@argument("names", nargs="*", metavar="VAR", help="restore only these; the rest stay on disk")
@argument("--force", action="store_true", help="replace variables that have been defined since")
@argument("--gpu", action="store_true", help="put data back on its GPUs, also after a plain %%gpu_restore")
@argument("--list", action="store_true", help="show what is kept, and restore nothing")
@argument("--from", dest="stash", metavar="ID", help="use one stash that --list shows, also of another notebook")
@argument("--discard", action="store_true", help="delete what is kept instead of restoring it")
def gpu_restore(session: Session, options: Namespace) -> None:
    """Bring back the variables that %gpu_restart --keep or %gpu_keep saved.

    Device data comes back on the host, unless --gpu is given.
    """
    from nbgpu.kernel.keep import restoring, wording

    if options.list:
        restoring.show(session.shell, session.run)
    elif options.discard:
        restoring.discard(session.shell, session.run, options.names, options.stash)
    elif session.run.journal.info.ending == "restart":
        raise BadInput("This kernel is about to restart, so nothing was restored; run %gpu_restore in the new one.")
    else:
        wishes = restoring.Wishes(wording.split_names(options.names), options.force, options.stash, options.gpu)
        if not restoring.restore(session.shell, session.run, wishes):
            tell_panel(session.shell, incomplete=True)
