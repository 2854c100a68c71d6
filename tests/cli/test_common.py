"""What all commands share: help, exit statuses, secrets and the user's mistakes."""

import re
import socket
from pathlib import Path

import pytest

import burstwire as bw
from tests.cli.support import assert_failed, assert_succeeded, finish, listening, run
from tests.support import needs, netns


@pytest.mark.parametrize("command", ["perf", "send", "recv", "info", "doctor", "path"])
def test_help_has_examples_and_the_manual_has_every_option(command):
    done = run(command, "--help")
    assert_succeeded(done)
    text = done.stdout.decode()
    assert f"examples:\n  burstwire {command}" in text
    manual = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    assert [option for option in re.findall(r"--[a-z-]+", text) if option not in manual] == []


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("pref", 2, "invalid choice"),
        ("perf --listen", 2, "needs an address"),
        ("perf --duration soon", 2, "'soon' is not valid"),
        ("perf --size 1G", 2, "1 B to 64 KiB"),
        ("perf --transport sctp", 2, "invalid choice"),
        ("perf 127.0.0.1", 2, "port is missing"),
        ("send file 127.0.0.1:99999", 2, "0 to 65535"),
        ("send absent 127.0.0.1:0", 1, "cannot read absent: No such file"),
        ("send . 127.0.0.1:0", 1, "is a directory"),
        ("send file 127.0.0.1:0 --secret-file absent", 2, "cannot read the secret file absent"),
        ("send file 127.0.0.1:0 --secret-file file", 2, "is empty"),
        ("send file 127.0.0.1:0 --secret-file /dev/zero", 2, "is longer than"),
        ("send file 127.0.0.1:0 --secret hunter2", 2, "unrecognized"),
        ("recv 127.0.0.1:0", 2, "required: -o"),
        ("recv 7000 -o out", 2, "host is missing"),
        ("recv 127.0.0.1:0 -o .", 1, "name of a file"),
        ("recv 127.0.0.1:0 -o absent/", 1, "name of a file"),
        ("recv 127.0.0.1:0 -o absent/out", 1, "cannot write absent/out: No such file"),
        ("recv :0 -o out", 2, "--allow-anonymous"),
        ("perf --listen 0.0.0.0:0", 2, "--secret-file"),
        ("doctor 127.0.0.1", 2, "port is missing"),
        ("doctor --timeout 0", 2, "out of range"),
        ("doctor --secret-file absent", 2, "cannot read the secret file absent"),
    ],
)
def test_a_mistake_gets_its_cause_and_leaves_nothing(tmp_path, line, status, cause):
    (tmp_path / "file").write_text("\n")
    assert_failed(run(*line.split(), cwd=tmp_path), status, cause)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("line", ["perf", "recv 127.0.0.1:0 -o -", "info", "doctor"])
def test_a_bad_variable_is_one_error(line):
    done = run(*line.split(), env={"BURSTWIRE_WINDOW": "lots"})
    assert_failed(done, 2, "BURSTWIRE_WINDOW='lots'")
    assert len(done.stderr.splitlines()) == 1


def test_a_misspelt_variable_is_one_warning():
    done = run("perf", "--json", "--duration", "1ms", env={"BURSTWIRE_WINDWO": "4M"})
    assert_succeeded(done)
    said = re.sub(r"Other programs kept the CPU .*\n", "", done.stderr)  # Other tests may be running.
    assert re.fullmatch(r"burstwire: warning: BURSTWIRE_WINDWO .* BURSTWIRE_WINDOW\?\n", said)


@pytest.fixture
def silent_address():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{silent.getsockname()[1]}"


@pytest.mark.parametrize("command", [["perf"], ["send", "-"]])
def test_a_silent_peer_is_named(command, silent_address):
    assert_failed(run(*command, silent_address, env={"BURSTWIRE_RETRIES": "1"}), 1, silent_address)


def test_a_port_in_use(silent_address):
    assert_failed(run("recv", silent_address, "-o", "-"), 1, "in use")


def test_a_receiver_outlasts_the_wrong_command_and_the_wrong_secret(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("correct horse battery\n")
    right, wrong = (
        {"BURSTWIRE_SECRET": "correct horse battery"},
        {"BURSTWIRE_SECRET": "incorrect horse staple"},
    )
    with listening("recv", "127.0.0.1:0", "-o", "-", "--secret-file", secret) as (receiver, address):
        assert_failed(run("perf", address, env=right), 1, "this is `burstwire recv`")
        assert_failed(run("send", "-", address, input=b"wrong", env=wrong), 1, "secret")
        assert_failed(run("send", "-", address, input=b"none"), 1, "secret")
        assert_succeeded(run("send", "-", address, input=b"right", env=right))
        assert finish(receiver).stdout == b"right"


def test_a_secret_file_with_a_byte_order_mark_gets_a_warning(tmp_path):
    (tmp_path / "secret").write_text("correct horse battery\r\n", encoding="utf-8-sig")
    with bw.listen("127.0.0.1:0", secret="correct horse battery") as listener:
        done = run("perf", listener.address, "--secret-file", tmp_path / "secret")
    assert_failed(done, 1, "different secrets")
    assert "starts with a byte order mark" in done.stderr


def test_another_program_is_not_taken_for_a_receiver():
    with bw.listen("127.0.0.1:0") as listener:
        assert_failed(run("send", "-", listener.address, input=b"data"), 1, "is not `burstwire recv`")


def test_anonymous_transfer_between_two_hosts():
    needs.require_namespaces()
    with netns.pair() as (a, b):
        arguments = ("recv", ":7000", "-o", "-", "--allow-anonymous")
        with listening(*arguments, prefix=b.command()) as (receiver, _):
            assert_succeeded(run("send", "-", f"{b.ipv4}:7000", input=b"data", prefix=a.command()))
            assert finish(receiver).stdout == b"data"
