"""Reads what the user asked for from the environment and from keywords."""

import functools
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from burstwire import mtu
from burstwire._interrupts import let_through
from burstwire.errors import ConfigError
from burstwire.params import _units
from burstwire.params._table import PARAMETERS, TABLE, Parameter

_PREFIX = "BURSTWIRE_"
_KNOWN_VARIABLES = {parameter.variable for parameter in TABLE} | {
    "BURSTWIRE_ENCRYPT",
    "BURSTWIRE_SECRET",
    "BURSTWIRE_TRANSPORT",
}
# Weakest first, so that a later entry replaces an earlier one.
_VARIABLES: dict[str, tuple[Parameter, _units.Unit | None]] = {
    **{older.variable: (row, older.unit) for row in TABLE for older in row.older_names},
    **{row.variable: (row, None) for row in TABLE},
}
# A misspelt option of `Endpoint`, `listen` or `connect` ends up among the parameters.
_OPTIONS = (
    "allow_anonymous",
    "encrypt",
    "on_request",
    "private_data",
    "secret",
    "service",
    "timeout",
    "transport",
    "wait",
)
_MISPLACED = {
    "on_request": "it belongs to `listen`",
    "private_data": "it belongs to `connect`",
    "service": "it belongs to `listen`; to connect, write host:port/service",
    "wait": "it belongs to `connect`",
    "secret_file": "read the file, and give what it holds as `secret`",
    "world_size": "a group takes that as `size`",
    "timeout": "it belongs to each call that waits, such as `connect`, `accept` or `recv`",
}
# What Kubernetes injects for a service called "burstwire" or "burstwire-something".
_SERVICE_VARIABLE = r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)"
_SERVICE_SCHEMES = ("tcp://", "udp://", "sctp://")
# These pick one thing among several, so the nearest valid value would be the wrong thing.
_SELECTORS = ("ib_port", "gid_index", "pkey", "service_level")


class Request(NamedTuple):
    value: Any
    source: str


def lookup(name: str) -> Parameter:
    try:
        return PARAMETERS[name]
    except KeyError:
        near = _nearest(str(name), (known for known in (*PARAMETERS, *_OPTIONS) if known != name))
        hint = f"did you mean {near!r}?" if near else f"the parameters are {', '.join(sorted(PARAMETERS))}"
        raise ConfigError(f"unknown option {name!r}: {_MISPLACED.get(name, hint)}") from None


def convert(parameter: Parameter, value: object, label: str, unit: _units.Unit | None = None) -> Any:
    """`value` in the parameter's own type, not yet checked against its range."""
    try:
        if parameter.unit != "text":
            return _units.read(value, unit or parameter.unit)
        if not isinstance(value, str) or not _units.unquote(value).isprintable():
            raise ValueError("expected a name, as a str")
        return _units.unquote(value)
    except ValueError as error:
        let_through(error)
        raise ConfigError(f"{label}={reprlib.repr(value)} is not valid: {error}") from None


def gather(environ: Mapping[str, str], keywords: Mapping[str, object]) -> dict[str, Request]:
    """The strongest request for each parameter that has one. An overridden variable is not even parsed."""
    requests = {
        name: Request(_checked(lookup(name), value, name), "argument") for name, value in keywords.items()
    }
    present = {}
    for variable in environ:
        if variable in _VARIABLES or variable[: len(_PREFIX)].upper() == _PREFIX:
            text = environ[variable]
            if not _units.unquote(text) or (variable.endswith("_PORT") and text.startswith(_SERVICE_SCHEMES)):
                continue
            if variable in _VARIABLES:
                present[variable] = text
            elif complaint := _complaint(variable):
                warnings.warn(complaint, stacklevel=3)
    for variable, (parameter, unit) in reversed(_VARIABLES.items()):
        if variable in present and parameter.name not in requests:
            requests[parameter.name] = Request(
                _checked(parameter, present[variable], variable, unit), variable
            )
    return requests


def _checked(parameter: Parameter, given: object, label: str, unit: _units.Unit | None = None) -> Any:
    value = convert(parameter, given, label, unit)
    # The registry judges tx_burst together with qp_size.
    if parameter.unit == "text" or parameter.name == "tx_burst":
        return value
    if parameter.name == "ib_mtu" and value not in mtu.IB_MTUS:
        problem = f"{label}={given!r} is not an InfiniBand MTU ({', '.join(map(str, mtu.IB_MTUS))})"
        if label != "DAPL_IB_MTU":
            raise ConfigError(problem)
        value = mtu.select(value, mtu.IB_MTUS[-1])
        warnings.warn(f"{problem}: using {value}, as DAPL does", stacklevel=4)
    if value < parameter.minimum or (value > parameter.maximum and parameter.name in _SELECTORS):
        low, high = (_units.show(bound, parameter.unit) for bound in (parameter.minimum, parameter.maximum))
        raise ConfigError(f"{label}={given!r} is out of range: use a value from {low} to {high}")
    return value


@functools.lru_cache(maxsize=64)
def _complaint(variable: str) -> str | None:
    # Never quote the value: the variable may be a misspelt BURSTWIRE_SECRET.
    if variable in _KNOWN_VARIABLES or re.fullmatch(_SERVICE_VARIABLE, variable):
        return None
    near = _nearest(variable[len(_PREFIX) :], (known[len(_PREFIX) :].lower() for known in _KNOWN_VARIABLES))
    hint = f"; did you mean {_PREFIX}{near.upper()}?" if near else ""
    return f"{variable} is not a burstwire setting and is ignored{hint}"


def _nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib  # only a mistake pays for the import

    return next(iter(difflib.get_close_matches(word.lower(), list(known), n=1)), None)
