"""Sizes, counts and times, as people type and read them."""

import math
import operator
import re
from typing import Any, Literal

from burstwire._interrupts import let_through

Unit = Literal["bytes", "count", "seconds", "milliseconds"]

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_MULTIPLES = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NANOSECONDS = {
    spelling: scale
    for scale, spellings in (
        (1, "ns nsec"),
        (10**3, "us usec \N{GREEK SMALL LETTER MU}s"),  # casefold() turns the micro sign into mu
        (10**6, "ms msec millisecond milliseconds"),
        (10**9, "s sec secs second seconds"),
        (60 * 10**9, "min mins minute minutes"),
        (3600 * 10**9, "h hour hours"),
    )
    for spelling in spellings.split()
}
_EXPECTED: dict[Unit, str] = {
    "bytes": "a whole number of bytes, such as 4096, 64K or 4 MiB",
    "count": "a whole number, such as 500",
    "seconds": "a time in seconds or with a unit, such as 0.5, 20ms or 100us",
    "milliseconds": "a time in milliseconds or with a unit, such as 800 or 2s",
}
_DIGITS = r"[0-9]{1,30}(?:_[0-9]{1,30}){0,10}"
_QUANTITY = rf"([+-]?(?:{_DIGITS}(?:\.[0-9]{{0,30}})?|\.[0-9]{{1,30}})(?:e[+-]?[0-9]{{1,2}})?)\s*(\w*)"


def unquote(text: str) -> str:
    """Drop outer white space, and the quotes that `docker --env-file` and others leave on a value."""
    text = text.strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def read(value: object, unit: Unit) -> int | float:
    """A number or its spelling, as `float` seconds or an `int`. The `ValueError` says what was expected."""
    number = (
        _from_text(unquote(value).casefold(), unit) if isinstance(value, str) else _from_number(value, unit)
    )
    if number is None:
        raise ValueError(f"expected {_EXPECTED[unit]}")
    return number


def _from_number(value: Any, unit: Unit) -> int | float | None:
    is_time = unit in ("seconds", "milliseconds")
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return None
    try:
        if not is_time and hasattr(value, "__index__"):
            return operator.index(value)
        number = float(value)
    except (OverflowError, TypeError, ValueError) as error:
        let_through(error)
        return None
    if not math.isfinite(number):
        return None
    if is_time:
        return number / 1000 if unit == "milliseconds" else number
    return int(number) if number.is_integer() else None


def _from_text(text: str, unit: Unit) -> int | float | None:
    from fractions import Fraction  # slow to import, and most processes spell out no value

    is_time = unit in ("seconds", "milliseconds")
    if not is_time:
        if re.fullmatch(r"0x[0-9a-f]{1,16}", text):
            return int(text, 16)
        # With no unit there can be no fraction, so these commas can only separate thousands.
        if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+", text):
            text = text.replace(",", "")
        if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text):  # four, or four thousand?
            return None
    match = re.fullmatch(_QUANTITY, text)
    if match is None:
        return None
    number, suffix = Fraction(match[1]), match[2]
    if is_time:
        scale = _NANOSECONDS.get(suffix or ("s" if unit == "seconds" else "ms"))
        return None if scale is None else float(number * scale / 10**9)
    prefix = re.fullmatch(r"(?:([kmgt])i?)?(?:b|bytes?)?" if unit == "bytes" else r"(k)?", suffix)
    if prefix is None or (prefix[1] is None and number.denominator != 1):
        return None
    return math.floor(number * _MULTIPLES[prefix[1] or ""])


def show(value: float, unit: Unit) -> str:
    """The short spelling of a value, which `read` takes back."""
    if unit == "bytes":
        for name, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
            if value and value % scale == 0:
                return f"{int(value) // scale} {name}"
        return f"{value} B"
    if unit == "count":
        return str(value)
    if value and abs(value) < 1:
        return f"{value * 1e6:.12g} us" if abs(value) < 1e-3 else f"{value * 1e3:.12g} ms"
    return f"{value:.12g} s"
