"""Preconditions. An unmet one skips the test, but fails it in CI, where everything must run."""

import os
import shutil

import pytest

from tests.support import netns


def require(condition, reason):
    __tracebackhide__ = True
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"{reason} (CI is set, so this may not be skipped)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_root():
    __tracebackhide__ = True
    require(os.geteuid() == 0, "needs root")


def require_tool(*names):
    __tracebackhide__ = True
    missing = [name for name in names if shutil.which(name, path=netns.search_path()) is None]
    require(not missing, f"needs {', '.join(missing)} on PATH")


def require_namespaces():
    """Everything that `tests.support.netns` uses. Root in a container may still lack the right."""
    __tracebackhide__ = True
    require_root()
    require_tool(*netns.TOOLS)
    obstacle = netns.obstacle()
    require(obstacle is None, f"needs network namespaces: {obstacle}")
