"""Reads a magic's line, and turns every mistake in it into one sentence."""

from __future__ import annotations

import functools
import re
import shlex
from argparse import Namespace
from typing import Any, Callable

from IPython.core import magic_arguments
from IPython.core.error import UsageError

from nbgpu.kernel.session import Session
from nbgpu.units import BadInput, join_units, quote

_LONGEST_LINE = 10_000

Work = Callable[[Session, Namespace], None]
argument: Callable[..., Callable[[Work], Work]] = magic_arguments.argument


def magic(example: str, takes_cell: bool = False) -> Callable[[Work], Callable[..., None]]:
    """Makes a function with `@argument`s take a magic's line. `example` ends the sentence about a mistake in it."""

    def define(work: Work) -> Callable[..., None]:
        @functools.wraps(work)
        def run(session: Session, line: str, cell: str | None = None) -> None:
            try:
                work(session, Namespace(**vars(parse(run, line, example)), cell=cell))
            except BadInput as error:  # IPython shows a UsageError as its message alone, and fails the cell
                raise UsageError(str(error)) from None
            if cell is not None and not takes_cell:  # by run_cell_magic: a typed cell is rewritten to the line form
                session.shell.ex(session.shell.transform_cell(cell))

        return magic_arguments.magic_arguments()(run)  # type: ignore[no-any-return]

    return define


def parse(magic: Any, line: str, example: str) -> Namespace:
    if len(line) > _LONGEST_LINE:
        raise BadInput(f"That line is longer than {_LONGEST_LINE} characters; write it like: {example}")
    # Word processors and chat programs turn "--" into a dash, and IMEs type a wide space.
    line = re.sub(r"(?<!\S)[–—−]-?(?=[a-z])", "--", re.sub(r"\s", " ", line))
    try:
        options: Namespace = magic.parser.parse_args(join_units(shlex.split(line, comments=True)))
    except ValueError:
        raise BadInput(f"{quote(line)} has an unclosed quote; write it like: {example}") from None
    except UsageError as error:
        problem = str(error)
        raise BadInput(f"{problem[0].upper()}{problem[1:]}; write it like: {example}") from None
    return options
