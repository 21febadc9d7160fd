"""Growth, limit and device: where each comes from.

Beside each variable that nbgpu writes goes `NBGPU_SET_<name>` with the same value, and `NBGPU_WAS_<name>` with the
user's value if there was one. A variable that differs from its marker is the user's own. A marker for each variable,
and not one for all, survives the merging of a server's, a kernelspec's and a kernel's environments.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Callable, Iterable, Mapping

from nbgpu.model import Settings
from nbgpu.units import MIB, BadInput, Size, format_bytes, parse_duration, parse_size, quote, tidy

#: Set by the server at launch: the `session` in the header of the requests that it sends itself.
SERVER_SESSION = "NBGPU_SERVER_SESSION"

SMALLEST_LIMIT = 32 * MIB

_SET, _WAS = "NBGPU_SET_", "NBGPU_WAS_"
_YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_LONGEST_DEVICE_LIST = 200


def parse_limit(text: str) -> Size | None:
    if tidy(text) in ("none", "off"):
        return None
    limit = parse_size(text)
    if not limit.is_share and limit.amount < SMALLEST_LIMIT:
        raise BadInput(
            f"No framework can start within {limit}; give at least {format_bytes(SMALLEST_LIMIT)}, like 4GB."
        )
    return limit


def parse_device(text: str) -> str | None:
    bare = tidy(text, _LONGEST_DEVICE_LIST)
    if bare in ("all", "auto"):
        return None if bare == "all" else bare
    numbers = re.split(r"\s*,\s*|\s+", re.sub(r"^[\[(]\s*|\s*,?\s*[\])]?$", "", bare))
    if not all(number.isdecimal() for number in numbers):
        raise BadInput(f"{quote(text)} is not a device; give auto, all, or GPU numbers like 1 or 0,1.")
    return ",".join(str(int(number)) for number in numbers)


def parse_growth(text: str) -> bool:
    if tidy(text) not in _YES + NO:
        raise BadInput(f"{quote(text)} is neither on nor off; write it like true or false.")
    return tidy(text) in _YES


_PARSERS: dict[str, Callable[[str], Any]] = {"growth": parse_growth, "limit": parse_limit, "device": parse_device}


def with_value(settings: Settings, name: str, typed: object, source: str) -> Settings:
    """`settings` with one of `growth`, `limit` and `device` read from what was typed."""
    changes = {name: _PARSERS[name](str(typed)), f"{name}_source": source}
    return dataclasses.replace(settings, **changes)


def read(
    environ: Mapping[str, str],
    config: Mapping[str, object] | None = None,
    complain: Callable[[str], None] | None = None,
) -> Settings:
    """The server's defaults, then IPython's config, then the user's variables, each overriding the last.

    A bad value raises BadInput, unless there is a `complain` to tell: then it is left out.
    """
    settings = Settings()
    for name in _PARSERS:
        for typed, source in _given(name, environ, config):
            try:
                settings = with_value(settings, name, typed, source)
            except BadInput as error:
                if complain is None:
                    raise BadInput(f"{source}: {error}") from None
                complain(f"ignoring {source}: {error}")
    return settings


def parse_idle_time(text: str) -> float | None:
    return None if tidy(text) in ("none", "never", *NO) else parse_duration(text)


def idle_seconds_to_park(
    environ: Mapping[str, str], config: Mapping[str, object] | None, complain: Callable[[str], None]
) -> float | None:
    seconds = None
    for typed, source in _given("park_after", environ, config):
        try:
            seconds = parse_idle_time(str(typed))
        except BadInput as error:
            complain(f"ignoring {source}: {error}")
    return seconds


def _given(name: str, environ: Mapping[str, str], config: Mapping[str, object] | None) -> list[tuple[object, str]]:
    """Each value with its source, weakest first."""
    sources = (
        (environ.get(f"NBGPU_DEFAULT_{name.upper()}"), "the server's default"),
        ((config or {}).get(name), f"c.Nbgpu.{name}"),
        (environ.get(f"NBGPU_{name.upper()}"), f"NBGPU_{name.upper()}"),
    )
    return [(typed, source) for typed, source in sources if typed not in (None, "")]


def limit_bytes(limit: Size | None, total_bytes: int | None) -> int | None:
    """What a limit comes to on one card."""
    count = limit.of(total_bytes) if limit else None
    return None if count is None else max(count, SMALLEST_LIMIT)


def limit_share(limit: Size | None, total_bytes: int | None) -> float | None:
    """A limit as the fraction of a card that frameworks ask for; None if it restricts nothing or cannot be known."""
    count = limit_bytes(limit, total_bytes)
    if count is not None and total_bytes:
        return count / total_bytes if count < total_bytes else None
    return limit.amount if limit and limit.is_share and limit.amount < 1 else None


def marked(variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """`variables` with the markers that say that they are nbgpu's, and what they replace."""
    own = users_own(environ, only=variables)
    result = dict(variables)
    for name, value in variables.items():
        result[_SET + name] = value
        if name in own:
            result[_WAS + name] = own[name]
    return result


def users_own(environ: Mapping[str, str], only: Iterable[str] | None = None) -> dict[str, str]:
    """`environ` as it would be had nbgpu written nothing. Copying all of `os.environ` is slow, hence `only`."""
    keys = environ if only is None else [key for name in only for key in with_markers(name) if key in environ]
    everything = {key: environ[key] for key in keys}
    own = {name: value for name, value in everything.items() if not name.startswith((_SET, _WAS))}
    for name in [name for name, value in own.items() if everything.get(_SET + name) == value]:
        del own[name]
        if _WAS + name in everything:
            own[name] = everything[_WAS + name]
    return own


def with_markers(name: str) -> tuple[str, str, str]:
    """The names that `marked` may write for one variable."""
    return name, _SET + name, _WAS + name
