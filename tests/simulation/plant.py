"""Shows that the simulation has teeth: `python -m tests.simulation.plant [NAME ...]`.

Plants one protocol bug at a time in a scratch copy of the source, and runs seeds until one fails.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Bug(NamedTuple):
    path: str
    right: str
    wrong: str


BUGS = {
    "refusal-forgotten": Bug(
        "python/burstwire/cm/table.py",
        "(S.REJ_SENT, In.REQ): (S.REJ_SENT,",
        "(S.REJ_SENT, In.REQ): (S.IDLE,",
    ),
    "no-time-wait": Bug(
        "python/burstwire/cm/table.py",
        "(S.ESTABLISHED, In.DREQ): (S.TIME_WAIT,",
        "(S.ESTABLISHED, In.DREQ): (S.IDLE,",
    ),
    "close-too-early": Bug(
        "rust/core/src/transport/datagram/engine/entry.rs",
        "sender.stop_confirmed && sender.delivered == sender.written",
        "sender.stop_confirmed",
    ),
    "credit-not-resent": Bug(
        "rust/core/src/transport/datagram/reliable/mod.rs",
        "if due {\n            self.sender.send_notice();",
        "if due {\n            self.receiver.hurry();",
    ),
    "abort-not-sent": Bug("rust/core/src/record/writer.rs", "sink.commit(Record::Abort);", ""),
    "turn-not-passed": Bug(
        "rust/core/src/operation/queue.rs", "self.news.has_work |= head.is_transfer();", ""
    ),
    "knock-not-made": Bug(
        "rust/core/src/transport/datagram/engine/output.rs", "entry.knock_if_backlogged();", ""
    ),
    "mtu-never-lowered": Bug(
        "rust/core/src/transport/datagram/engine/peers.rs", "peer.mtu.verify(now);", "let _ = peer;"
    ),
    "gap-skipped": Bug(
        "rust/core/src/transport/datagram/reliable/receiver.rs",
        "self.out_of_order.pop_reaching(self.delivered)",
        "self.out_of_order.pop_reaching(self.delivered + 8)",
    ),
}


def copy_source(scratch):
    junk = shutil.ignore_patterns("__pycache__", "*.so")
    for name in ("python", "rust", "tests"):
        shutil.copytree(ROOT / name, scratch / name, ignore=junk)
    for name in ("Cargo.toml", "Cargo.lock"):
        shutil.copy2(ROOT / name, scratch)
    if (built := ROOT / "target/checked").exists():  # Spares compiling the dependencies again.
        shutil.copytree(built, scratch / "target/checked")


def build(scratch):
    settings = {"PYO3_PYTHON": sys.executable, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    command = "cargo build --quiet --profile checked --package burstwire-bindings --target-dir target"
    run = subprocess.run(command.split(), cwd=scratch, env=os.environ | settings, capture_output=True)
    if run.returncode:
        sys.exit(f"the scratch copy does not build:\n{run.stderr.decode()}")
    (library,) = (scratch / "target/checked").glob("*.so")
    shutil.copy(library, scratch / f"python/burstwire/_core{sysconfig.get_config_var('EXT_SUFFIX')}")


def first_failure(scratch, seeds):
    command = [sys.executable, "-B", "-m", "tests.simulation", "0", str(seeds), "--max-failures", "1"]
    environment = os.environ | {"PYTHONPATH": str(scratch / "python")}
    run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    failure = next((line for line in run.stdout.splitlines() if line.startswith("seed ")), None)
    if run.returncode and not failure:
        sys.exit(f"the simulation did not run:\n{run.stderr}")
    return failure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.plant", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BUGS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=10_000, help="give up after this many")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BUGS):
        parser.error(f"there is no bug named {unknown.pop()}")
    missed = 0
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        copy_source(scratch)
        build(scratch)
        if failure := first_failure(scratch, 200):
            sys.exit(f"it fails with no bug planted: {failure}")
        for name in args.names or BUGS:
            path, right, wrong = BUGS[name]
            source = (scratch / path).read_text()
            if source.count(right) != 1:
                sys.exit(f"{name} no longer fits {path}")
            (scratch / path).write_text(source.replace(right, wrong))
            build(scratch)
            failure = first_failure(scratch, args.seeds)
            (scratch / path).write_text(source)
            print(f"{name}:", f"caught by {failure}" if failure else "MISSED", flush=True)
            missed += not failure
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
