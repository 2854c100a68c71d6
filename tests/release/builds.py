"""The releases, and their builds. `python -m tests.release.builds` makes those that are missing."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

#: The commit of each released version, oldest first.
RELEASES = {
    "0.1.0": "354c5590c51064269093ca5a2397ca7772e2c273",
}


def folder(commit):
    """Holds the release and its dependencies. The extension fits only the interpreter that built it."""
    return ROOT / "build" / "releases" / f"{commit[:7]}-{sys.implementation.cache_tag}"


def environment(version):
    """The variables with which this interpreter imports a release in place of the current build."""
    installed = folder(RELEASES[version])
    if not installed.is_dir():
        raise FileNotFoundError(f"release {version} is not built in {installed}: run `make releases`")
    return {"PYTHONPATH": str(installed)}


def build(commit):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        sys.exit(
            f"cannot read the released commit {commit} ({archive.stderr.decode().strip()}): "
            "in a shallow clone, run `git fetch --unshallow`"
        )
    installed = folder(commit)
    partial = installed.with_suffix(".partial")
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
        # The flags are those of `make build`, so that a benchmark compares only the code.
        maturin = ["maturin", "build", "--release", "--locked", "--quiet", "-i", sys.executable, "-o", "dist"]
        subprocess.run([sys.executable, "-m", *maturin], cwd=source, check=True)
        (wheel,) = Path(source, "dist").iterdir()
        pip = ["pip", "install", "--quiet", "--upgrade", "--target", partial, wheel]
        subprocess.run([sys.executable, "-m", *pip], check=True)
    partial.rename(installed)


if __name__ == "__main__":
    for commit in RELEASES.values():
        if not folder(commit).is_dir():
            build(commit)
