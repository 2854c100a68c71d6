"""The parameter registry: what was asked for, what the devices allow, and what is in force."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from burstwire import mtu
from burstwire.errors import ConfigError
from burstwire.params import _units
from burstwire.params._input import Request, convert, gather, lookup
from burstwire.params._table import PARAMETERS, TABLE, Limits

__all__ = ["Limits", "Registry", "Setting"]

_DEFAULTS: dict[str, Any] = {parameter.name: parameter.default for parameter in TABLE}


class Setting(NamedTuple):
    """One parameter's value and how it came about, from `Registry.describe`.

    `name` is the parameter, `value` is in force, and `desired` was asked for. `source` is "default", the name
    of an environment variable, "argument" or "set_param". `capped_by` says what keeps `value` from being
    `desired`, and is None if they are equal.
    """

    name: str
    value: int | float | str
    desired: int | float | str
    source: str
    capped_by: str | None


class _Bound(NamedTuple):
    value: Any
    by: str


_MAXIMA = {parameter.name: _Bound(parameter.maximum, "its maximum") for parameter in TABLE}


class Registry:
    """Works out an endpoint's parameters from keywords, the environment and the defaults.

    `Limits` lists the names. Each value comes from the first of: its keyword, `BURSTWIRE_<NAME>` in `environ`
    (by default `os.environ`), an older name there, and its default. A request above a maximum is clamped. One
    below a minimum, or an unknown name, raises `ConfigError`. A call that raises changes nothing.
    """

    __slots__ = ("_capped_by", "_limits", "_maxima", "_requests")

    def __init__(self, environ: Mapping[str, str] | None = None, /, **params: object) -> None:
        self._adopt(gather(os.environ if environ is None else environ, params), _MAXIMA)

    @property
    def desired(self) -> Limits:
        """The `Limits` that were asked for, before any clamping."""
        return Limits(**(_DEFAULTS | {name: request.value for name, request in self._requests.items()}))

    @property
    def limits(self) -> Limits:
        """The `Limits` that are in force."""
        return self._limits

    def get_param(self, name: str) -> Any:
        """Return the value in force of the parameter `name`."""
        return getattr(self._limits, lookup(name).name)

    def chk_param(self, name: str, value: object) -> Any:
        """Return what `value` would be clamped to for the parameter `name`, without storing it."""
        request = Request(convert(lookup(name), value, name), "set_param")
        return _settle(self._requests | {name: request}, self._maxima)[0][name]

    def set_param(self, name: str, value: object) -> Any:
        """Ask for `value` for the parameter `name`, and return the value now in force, which may be clamped.

        Raises `ConfigError` for a value that is not valid, or that leaves `tx_burst` too large for `qp_size`.
        """
        request = Request(convert(lookup(name), value, name), "set_param")
        self._adopt(self._requests | {name: request}, self._maxima)
        return self.get_param(name)

    def set_param_max(self, name: str, maximum: object, by: str = "set_param_max") -> Any:
        """Lower the maximum of the parameter `name`, as a device does, and return the maximum now in force.

        The value is clamped again, and `describe` then gives `by` as the cause. A maximum is never raised.
        One below the parameter's minimum raises `ConfigError`.
        """
        parameter = lookup(name)
        if parameter.unit == "text":
            raise ConfigError(f"{name} is a name, so it has no maximum")
        bound = convert(parameter, maximum, f"the maximum of {name}")
        if bound < parameter.minimum:
            allowed, needed = (_units.show(value, parameter.unit) for value in (bound, parameter.minimum))
            raise ConfigError(f"{by} limits {name} to {allowed}, below its minimum of {needed}")
        if name == "ib_mtu":
            bound = mtu.round_down(bound)
        if bound < self._maxima[name].value:
            self._adopt(self._requests, self._maxima | {name: _Bound(bound, by)})
        return self._maxima[name].value

    def describe(self, name: str) -> Setting:
        """Return a `Setting`: the value of the parameter `name`, where it came from, and what capped it."""
        value = self.get_param(name)
        desired, source = self._requests.get(name, (_DEFAULTS[name], "default"))
        return Setting(name, value, desired, source, self._capped_by[name] if value != desired else None)

    def __repr__(self) -> str:
        values = self._limits._asdict().items()
        changed = (f"{name}={value!r}" for name, value in values if value != _DEFAULTS[name])
        return f"Registry({', '.join(changed)})"

    def _adopt(self, requests: dict[str, Request], maxima: dict[str, _Bound]) -> None:
        # Neither table is ever changed in place, so registries share `_MAXIMA` until a device lowers one.
        values, capped_by = _settle(requests, maxima)
        _check_burst(requests, values["qp_size"], capped_by.get("qp_size"))
        self._requests, self._maxima, self._capped_by = requests, maxima, capped_by
        self._limits = Limits(**values)


def _settle(requests: dict[str, Request], maxima: dict[str, _Bound]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values in force, and the last thing that moved each. The order of earlier calls plays no part."""
    values = _DEFAULTS.copy()
    capped_by = {}

    def at_most(name: str, bound: float, by: str) -> None:
        if values[name] > bound:
            values[name], capped_by[name] = bound, by

    def at_least(name: str, bound: float, by: str) -> None:
        if values[name] < bound:
            values[name], capped_by[name] = bound, by

    for name, request in requests.items():
        values[name] = request.value
        if PARAMETERS[name].unit != "text":
            at_least(name, PARAMETERS[name].minimum, "its minimum")
    for name, bound in maxima.items():
        if name != "ib_device":
            at_most(name, *bound)
    at_most("ib_mtu", mtu.round_down(values["ib_mtu"]), "the InfiniBand MTUs")

    # An error flushes every send in the ring to the completion queue at once.
    at_most("qp_size", maxima["cq_size"].value + 1, maxima["cq_size"].by)
    at_least("cq_size", values["qp_size"] - 1, "qp_size")
    # A default burst of half the ring lets one half fill while the other completes.
    at_most(
        "tx_burst", values["qp_size"] - 1 if "tx_burst" in requests else values["qp_size"] // 2, "qp_size"
    )

    # Backoff cannot start above its cap. A cap that nobody chose gives way.
    if "backoff_cap" not in requests:
        for timer in ("reply_time", "rtu_time"):
            at_least("backoff_cap", min(values[timer], maxima["backoff_cap"].value), timer)
    for timer in ("reply_time", "rtu_time"):
        at_most(timer, values["backoff_cap"], "backoff_cap")
    return values, capped_by


def _check_burst(requests: dict[str, Request], qp_size: int, qp_capped_by: str | None) -> None:
    burst = requests.get("tx_burst")
    if burst is None or 0 < burst.value < qp_size:
        return
    ring = f" (capped by {qp_capped_by})" if qp_capped_by else _origin(requests.get("qp_size"))
    raise ConfigError(
        f"tx_burst={burst.value}{_origin(burst)} does not fit qp_size={qp_size}{ring}: "
        f"use a tx_burst from 1 to {qp_size - 1}, or leave it unset"
    )


def _origin(request: Request | None) -> str:
    return f" (from {request.source})" if request and request.source.isupper() else ""
