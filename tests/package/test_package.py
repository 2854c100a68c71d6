"""What importing burstwire costs, and the names that it promises to keep."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import burstwire as bw

ERRORS = (
    "AuthError BrokenPipe BufferTooSmall Closed ConfigError Error MessageTooLarge PeerLost Rejected Timeout "
    "Unreachable"
)
#: A name may be added here, but never taken away.
PUBLIC = {
    "burstwire": f"{ERRORS} Connection Endpoint Group Listener Request Selector SendRing Transfer "
    "backoff connect listen mtu params",
    "burstwire.aio": "Connection Endpoint Listener Selector connect listen",
    "burstwire.backoff": "Backoff",
    "burstwire.cli": "main",
    "burstwire.dask": "BurstwireBackend",
    "burstwire.endpoint": "Endpoint connect listen",
    "burstwire.errors": ERRORS,
    "burstwire.group": "Group",
    "burstwire.listener": "Listener Request",
    "burstwire.mtu": "select",
    "burstwire.params": "Limits Registry Setting",
    "burstwire.sa": "NoAnswer PathRecord Resolver",
    "burstwire.selector": "Selector",
    "burstwire.testing": "Network",
    "burstwire.torch": "register",
}
HEAVY = {"argparse", "asyncio", "ctypes", "dataclasses", "inspect", "multiprocessing", "ssl", "subprocess"}
OPTIONAL = {f"burstwire.{name}" for name in ("aio", "cli", "dask", "sa", "testing", "torch")}


def modules_with_public_names():
    package = Path(bw.__file__).parent
    for path in package.rglob("*.py"):
        parts = [
            part for part in path.relative_to(package.parent).with_suffix("").parts if part != "__init__"
        ]
        for node in ast.parse(path.read_text()).body:
            is_all = isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith("__all__")
            if is_all and ast.literal_eval(node.value) and not any(part.startswith("_") for part in parts):
                yield ".".join(parts)


def test_every_module_with_public_names_is_listed():
    assert sorted(modules_with_public_names()) == sorted(PUBLIC)


# `make test` does without torch.
each_module = pytest.mark.parametrize("name", [name for name in PUBLIC if name != "burstwire.torch"])


@each_module
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())


def surface(name):
    """A module, what it exports, and the public members that its classes have from this package."""
    module = importlib.import_module(name)
    yield name, module, None
    for export in module.__all__:
        yield export, (value := getattr(module, export)), None
        for base in value.__mro__ if inspect.isclass(value) else ():
            for member in vars(base) if base.__module__.startswith("burstwire") else ():
                found = inspect.getattr_static(value, member)
                if not member.startswith("_") and hasattr(found, "__get__"):
                    yield f"{export}.{member}", getattr(value, member), value


@each_module
def test_everything_public_has_a_docstring(name):
    missing = []
    for path, value, owner in surface(name):
        text = (value.__doc__ or "").strip()
        # The class of a named tuple may describe its fields.
        if text.startswith("Alias for field") and f"`{path.rpartition('.')[2]}`" in owner.__doc__:
            continue
        if len(text.split()) < 3 or not text.endswith("."):
            missing.append(path)
    assert missing == []


@each_module
def test_everything_public_has_a_true_signature(name):
    # These have no constructor of their own.
    made_elsewhere = BaseException, bw.Connection, bw.Transfer
    for path, value, _ in surface(name):
        if callable(value) and not (inspect.isclass(value) and issubclass(value, made_elsewhere)):
            parameters = inspect.signature(value).parameters
            # PyO3 shows a default that it cannot spell as an ellipsis.
            assert ... not in [parameter.default for parameter in parameters.values()], path
            assert not {"args", "kwargs"} & parameters.keys(), path


def test_the_walk_reaches_native_methods_and_properties():
    assert {"Connection.send", "Group.all_reduce", "SendRing.head"} < {
        path for path, *_ in surface("burstwire")
    }


def loaded_by(statement):
    code = f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_import_loads_nothing_heavy():
    loaded = loaded_by("import burstwire")
    assert "burstwire._core" in loaded
    assert loaded & (HEAVY | OPTIONAL) == set()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"burstwire"}


def test_the_import_leaves_the_gil_as_it_was(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    code = (
        "import sys, burstwire.aio, burstwire.testing; print(getattr(sys, '_is_gil_enabled', lambda: True)())"
    )
    has_gil = "t" not in sys.abiflags
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{has_gil}\n"


def test_the_import_starts_no_thread_and_opens_nothing():
    code = """
import os
def held():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
before = held()
import burstwire
print(held() == before, "libibverbs" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
