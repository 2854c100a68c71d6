"""Finds and runs the code blocks of the README and the guide.

`docs/internals/development.md` says what each kind of block means.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.peer import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guide").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

#: How Python reports a failed thread, task or child process, none of which changes the exit code.
_UNCAUGHT = re.compile(r"^(Exception (in thread|ignored)|Task exception|Process .*:$)", re.MULTILINE)
#: Seconds after which an example counts as a hang.
_PATIENCE = 100


class Example(NamedTuple):
    where: str
    language: str
    source: str
    #: The page's programs that a shell block names, by their file names.
    files: dict[str, str]
    #: The lines that it must print, or None if the page does not show them.
    output: list[str] | None

    def __str__(self):
        return self.where

    @property
    def is_for_elsewhere(self):
        return self.language == "sh" and bool(re.match(r"# (On|In) .*:\n", self.source))

    @property
    def needs_torch(self):
        return any("import torch" in source for source in (self.source, *self.files.values()))


def parse(name, text):
    """Raises `ValueError` for any block that would not be checked."""
    if re.search(r"```|~~~|\n\n {4}", FENCED.sub("", text)):
        raise ValueError(f"{name} has a block that is indented, or not between plain fences")
    examples, files, previous = [], {}, None
    for block in FENCED.finditer(text):
        language, source = block.groups()
        line = text.count("\n", 0, block.start()) + 1
        where = f"{name}:{line}"
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", source)):
            files[file[1]] = source
        elif language == "python":
            examples.append(Example(where, language, source, {}, re.findall(r"print\(.*  # (.*)", source)))
        elif language == "sh":
            named = {file: program for file, program in files.items() if file in source.split()}
            examples.append(Example(where, language, source, named, None))
        elif language == "text" and previous == "sh" and not examples[-1].is_for_elsewhere:
            examples[-1] = examples[-1]._replace(output=source.splitlines())
        else:
            raise ValueError(f"{where}: nothing checks this {language!r} block")
        previous = language
    if unused := files.keys() - {
        file for each in examples if not each.is_for_elsewhere for file in each.files
    }:
        raise ValueError(f"{name}: no block runs {', '.join(sorted(unused))}")
    return examples


def find():
    return [example for page in PAGES for example in parse(page.name, page.read_text())]


def _command(example, folder):
    if example.language == "sh":
        # The last job in the background must succeed too.
        return ["bash", "-e", "-o", "pipefail", "-c", f"{example.source}\nwait $!"]
    (folder / "example.py").write_text(example.source)
    if "init_process_group" in example.source:
        return ["torchrun", "--nproc-per-node", "2", "example.py"]
    return ["python", "example.py"]


def check(example, namespace, folder):
    """Runs it in an empty folder, which is also its home, with none of burstwire's variables."""
    for name, program in example.files.items():
        (folder / name).write_text(program)
    env = {name: value for name, value in os.environ.items() if not name.startswith("BURSTWIRE_")}
    env |= {"HOME": str(folder), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"}
    argv = namespace.command(*_command(example, folder))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=_PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, f"exit code {process.returncode}\n{output}\n{errors}"
    assert example.output in (None, output.splitlines()), f"expected {example.output}\n{output}\n{errors}"
    assert not _UNCAUGHT.search(errors), errors
