"""The magic that lends the card."""

from __future__ import annotations

from argparse import Namespace

from nbgpu.kernel.front_end import tell_panel
from nbgpu.kernel.magics.parsing import argument, magic
from nbgpu.kernel.session import Session
from nbgpu.units import BadInput, format_duration, parse_duration


@magic("%gpu_park --after 30m")
@argument("--after", metavar="TIME", help="Park whenever the kernel has been idle this long, such as 30m.")
@argument("--off", action="store_true", help="Stop parking when idle.")
@argument("--wait", metavar="TIME", help="Wake a parked kernel, waiting this long for room.")
def gpu_park(session: Session, options: Namespace) -> None:
    """Move PyTorch's GPU data to RAM, so that others can use the card. It is back before anything runs."""
    if sum((options.after is not None, options.off, options.wait is not None)) > 1:
        raise BadInput("Give only one of --after, --off and --wait; write it like: %gpu_park --after 30m")
    if not session.workspace.is_kernel():
        raise BadInput("Only a Jupyter kernel can be parked.")
    if options.after is not None:
        seconds = parse_duration(options.after)
        session.lot.park_when_idle_for(seconds)
        session.voice.say(f"this kernel parks whenever it has been idle for {format_duration(seconds)}.")
    elif options.off:
        session.lot.park_when_idle_for(None)
        session.voice.say("this kernel no longer parks when it is idle.")
    elif options.wait is not None:
        session.lot.wake_within(parse_duration(options.wait))
        session.voice.say("this kernel's data is on the GPU.")
    else:
        if session.frameworks.keeping_memory():
            tell_panel(session.shell, refusal="needs_restart")
        session.lot.park_after_this_request()
