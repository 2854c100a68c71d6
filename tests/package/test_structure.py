"""The package's layers: no import cycle, and a connection manager that names no transport."""

import ast
import graphlib
import re
from pathlib import Path

import burstwire

PACKAGE = Path(burstwire.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "*.pyi")
    for path in PACKAGE.rglob(pattern)
}
TRANSPORT_WORDS = {
    *("shm", "memory", "segment", "udp", "tcp", "sim", "simulated"),
    *("verbs", "rdma", "ib", "infiniband", "roce", "fabric", "lane", "lanes", "rc", "ud"),
}
#: The wire's numbers are listed in one place, so that no two transports take the same one.
WIRE_NUMBERS = {"Kind", "Field"}


def named_in_imports(path):
    """Wherever the statement is: in a function, under TYPE_CHECKING or in a stub."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def imported_by(module):
    """An import also runs the packages around its target, other than those around the importer."""
    found = set()
    for name in named_in_imports(MODULES[module]):
        found.add(name)
        while (name := name.rpartition(".")[0]) and not f"{module}.".startswith(f"{name}."):
            found.add(name)
    return found & MODULES.keys()


def test_there_is_no_import_cycle():
    graph = {module: imported_by(module) for module in MODULES}
    assert "burstwire.params" in graph["burstwire._core"]
    assert "burstwire.sa" in graph["burstwire._transports.verbs.fabric"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the modules.


def test_the_connection_manager_names_no_transport():
    modules, found = [name for name in MODULES if name.startswith("burstwire.cm")], []
    assert "burstwire.cm.manager" in modules
    for module in modules:
        found += [(module, name) for name in imported_by(module) if name.startswith("burstwire._transports")]
        source = MODULES[module].read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and node.name in WIRE_NUMBERS:
                source = source.replace(ast.get_source_segment(source, node), "")
        words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", source)}
        found += [(module, word) for word in words & TRANSPORT_WORDS]
    assert found == []
