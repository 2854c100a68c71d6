"""The lab itself, tried with rdma-core's own programs."""

import re
import subprocess
import sys

import pytest

from tests.rdma import image, lab

pytestmark = pytest.mark.timeout(600)

# Each ping-pong client gives up at once if its server is not listening yet.
WAIT_FOR_SERVER = "until ss -Hltn | grep -q 18515; do sleep 0.1; done"


def command_line(*arguments):
    command = [sys.executable, "-m", "tests.rdma.lab", *map(str, arguments)]
    return subprocess.run(command, cwd=image.ROOT, capture_output=True, text=True)


def test_a_command_runs_on_soft_roce_and_its_output_and_status_come_back(guest_image, tmp_path):
    script = f"""
        ibv_ud_pingpong -g 1 -n 100 &
        {WAIT_FOR_SERVER}
        ibv_ud_pingpong -g 1 -n 100 127.0.0.1
        wait
        python -c 'import sys; print("prefix", sys.prefix, file=sys.stderr)'
        echo lost >{tmp_path}/private
        echo kept >$LAB_SHARE/shared
        exit 7
    """
    done = command_line("--share", tmp_path, "--timeout", 300, "--", "sh", "-ec", script)
    assert done.returncode == 7, done.stdout + done.stderr
    assert done.stdout.count("100 iters in") == 2
    assert f"prefix {sys.prefix}\n" in done.stdout
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"shared": "kept\n"}


def test_joined_guests_have_their_own_mtus_and_lose_packets(guest_image):
    # UD has no resends, so the loss is counted and then lifted before the ping-pong.
    start = """
        set -e
        ibv_devinfo
        busybox ping -q -c 60 -i 0.01 -W 1 $LAB_PEER
        tc -s qdisc show dev $LAB_LINK
        tc qdisc del dev $LAB_LINK root
    """
    pingpong = "ibv_ud_pingpong -g 1 -n 100 -s 1024"
    server = f"{start}{pingpong} & {WAIT_FOR_SERVER}; touch $LAB_SHARE/listening; wait $!"
    client = f"{start}until [ -e $LAB_SHARE/listening ]; do sleep 0.1; done; {pingpong} $LAB_PEER"
    guests = lab.Guest(server, mtu=4200, loss=30), lab.Guest(client, mtu=1500, loss=30)
    for result, mtu in zip(lab.run_guests(*guests, timeout=300), (4096, 1024), strict=True):
        assert result.status == 0
        assert "100 iters in" in result.output
        assert re.search(rf"active_mtu:\s+{mtu}", result.output)
        assert int(re.search(r"dropped (\d+)", result.output)[1]) > 0


def test_the_deadline_stops_the_guest(guest_image):
    done = command_line("--timeout", 1, "--", "sleep", 1000)
    assert done.returncode == 124
    assert "stopped after 1 s" in done.stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--mtu 100", "mtu must be 1280 to 9000, not 100"),
        ("--mtu 1500 --mtu 1500 --loss 101", "loss must be 0 to 100"),
        ("--loss 2", "need two guests"),
        ("--mtu 1500 --mtu 1500 --mtu 1500", "one or two guests, not 3"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    done = command_line(*options.split(), "--", "true")
    assert done.returncode == 2
    assert complaint in done.stderr
