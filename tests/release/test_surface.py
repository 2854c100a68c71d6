"""Nothing that a release made public is gone."""

import importlib
from pathlib import Path

import pytest

import burstwire as bw
from tests.release import builds, surface
from tests.support.peer import Process


def change(module, code):
    """Run `code` as if it stood at the end of the module's source."""
    exec(code, vars(importlib.import_module(f"burstwire.{module}")))


#: A module of the first release, a change to it, and a statement that the change makes false.
REMOVALS = [
    ("mtu", "__all__.clear()", "burstwire.mtu.select exists"),
    ("endpoint", "del Endpoint.limits", "burstwire.Endpoint.limits exists"),
    ("selector", "del Selector.__enter__", "burstwire.Selector.__enter__ exists"),
    ("errors", "BufferTooSmall.__annotations__.clear()", "burstwire.BufferTooSmall.needed exists"),
    ("errors", "class Closed(Error): pass", "burstwire.errors.Closed derives from EOFError"),
    ("params", "Setting._fields = Setting._fields[::-1]", "burstwire.params.Setting has name at position 0"),
    ("selector", "Selector.register = lambda self, y: 0", "burstwire.Selector.register takes x by keyword"),
    ("endpoint", "def listen(*, address): pass", "burstwire.endpoint.listen takes address at position 0"),
    ("endpoint", "connect.__kwdefaults__['timeout'] = 1", "burstwire.connect has the default timeout=None"),
    (
        "selector",
        "Selector.close = lambda self, x: 0",
        "burstwire.Selector.close requires at most 0 arguments",
    ),
    ("aio", "Connection.recv = lambda self: 0", "burstwire.aio.Connection.recv is a coroutine function"),
    ("cli", "_COMMANDS = _COMMANDS[1:]", "`burstwire perf` exists"),
    ("cli._transfer", "add_quiet_option = id", "`burstwire send` takes --quiet with nargs=0"),
    ("_param_input", "del _VARIABLES['DAPL_TCLASS']", "$DAPL_TCLASS sets tclass"),
    ("_param_input", "del _VARIABLES['BURSTWIRE_WINDOW']", "$BURSTWIRE_WINDOW sets window"),
    ("_param_input", "PARAMETERS = {**PARAMETERS}; del PARAMETERS['tclass']", "tclass is a parameter"),
    ("cm.auth", "read_secret.__defaults__ = ({},)", "$BURSTWIRE_SECRET is read"),
]


def test_the_two_builds_are_apart(release, release_env):
    assert Path(release.run(lambda: bw._core.__file__)).is_relative_to(release_env["PYTHONPATH"])
    assert Path(bw._core.__file__).is_relative_to(builds.ROOT / "python")


def test_nothing_public_is_gone(release, spawn):
    gone = release.run(surface.describe) - spawn().run(surface.describe)
    assert not gone, "no longer true:\n" + "\n".join(sorted(gone))


def test_the_comparison_notices_each_kind_of_removal():
    with Process(env=builds.environment("0.1.0")) as first:
        before = first.run(surface.describe)
        for module, code, statement in REMOVALS:
            first.run(change, module, code)
            after = first.run(surface.describe)
            assert statement in before - after
            before = after


def test_a_commit_that_is_not_in_the_history_is_a_failure():
    with pytest.raises(SystemExit, match="git fetch --unshallow"):
        builds.build("1" * 40)
