"""What a program or a script can rely on in the `burstwire` that this process imports.

The surface is a set of statements. A compatible change only adds statements, so what a later build has
broken is the difference of two sets.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import inspect
import os
import pkgutil
import re
import warnings
from pathlib import Path
from unittest import mock

import burstwire as bw
from burstwire import cli

#: Programs get these from the library and never construct them, so their constructors may change.
_LIBRARY_MADE = {"Connection", "Limits", "Listener"}


def describe():
    return {*_names(), *_commands(), *_parameters(), *_options_and_counters(), *_entry_points()}


def _names():
    below = (found.name for found in pkgutil.walk_packages(bw.__path__, "burstwire."))
    for module in map(importlib.import_module, ["burstwire", *(name for name in below if "._" not in name)]):
        for name in getattr(module, "__all__", ()):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield f"{path} exists"
            if inspect.isclass(value):
                yield from _class(path, value)
            if callable(value) and name not in _LIBRARY_MADE:
                yield from _arguments(path, value)


def _class(path, cls):
    if issubclass(cls, BaseException):
        yield from (f"{path} derives from {base.__name__}" for base in cls.__mro__[1:])
    for position, field in enumerate(getattr(cls, "_fields", ())):
        yield f"{path} has {field} at position {position}"
    annotated = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
    for name in {*dir(cls), *annotated} - set(dir(object)):
        value = getattr(cls, name, None)
        if not name.startswith("_"):
            yield f"{path}.{name} exists"
            if callable(value):
                yield from _arguments(f"{path}.{name}", value)
        elif name.startswith("__") and callable(value):
            yield f"{path}.{name} exists"


def _arguments(path, function):
    yield f"{path} is {'a coroutine function' if inspect.iscoroutinefunction(function) else 'a plain call'}"
    try:
        arguments = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    except ValueError:  # Some built-ins have no signature.
        return
    required = 0
    for position, it in enumerate(arguments):
        if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            yield f"{path} takes {it.kind.description} arguments"
            continue
        if it.kind != it.KEYWORD_ONLY:
            yield f"{path} takes {it.name} at position {position}"
        if it.kind != it.POSITIONAL_ONLY:
            yield f"{path} takes {it.name} by keyword"
        if it.default is it.empty:
            required += 1
        else:
            yield f"{path} has the default {it.name}={it.default!r}"
    yield from (f"{path} requires at most {count} arguments" for count in range(required, len(arguments) + 1))


def _commands():
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main([])
    return _command("burstwire", parse.call_args.args[0])


def _command(path, parser):
    yield f"`{path}` exists"
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"argument {positionals.index(action)}"]:
            yield f"`{path}` takes {name} with nargs={action.nargs}"
            if not action.required:
                yield f"`{path}` has the default {name}={action.default!r}"
            yield from (f"`{path}` takes {choice} for {name}" for choice in action.choices or ())
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from _command(f"{path} {name}", subparser)


def _parameters():
    """Tries each upper-case string of the source as a variable, to find the older names too."""
    names = bw.params.Limits._fields
    source = "".join(path.read_text() for path in Path(bw.__file__).parent.rglob("*.py"))
    variables = {*re.findall(r'"([A-Z][A-Z0-9_]+)"', source), *(f"BURSTWIRE_{it.upper()}" for it in names)}
    for value in ("1", "4096"):  # Each parameter accepts one of these.
        for name in names:
            with contextlib.suppress(bw.ConfigError):
                bw.params.Registry({}, **{name: value})
                yield f"{name} is a parameter"
        for variable in variables:
            with contextlib.suppress(bw.ConfigError), warnings.catch_warnings(action="ignore"):
                settings = map(bw.params.Registry({variable: value}).describe, names)
                yield from (f"${variable} sets {it.name}" for it in settings if it.source == variable)


def _options_and_counters():
    """The variables that an endpoint looks up by name, and the keys of `stats()`."""
    environ = type(os.environ)
    with mock.patch.object(environ, "__getitem__", autospec=True, side_effect=environ.__getitem__) as read:
        endpoint = bw.Endpoint()
    variables = (call.args[1] for call in read.call_args_list)
    yield from (f"${name} is read" for name in variables if name.startswith("BURSTWIRE_"))
    with endpoint, endpoint.listen() as listener:
        yield from (f"an endpoint counts {name}" for name in endpoint.stats())
        for transport in ("shm", "udp"):
            with bw.connect(listener.address, transport=transport) as conn:
                yield from (f"a connection on {transport} counts {name}" for name in conn.stats())


def _entry_points():
    for entry in importlib.metadata.distribution("burstwire").entry_points:
        yield f"{entry.name} is an entry point in {entry.group}"
