"""How a group forms, and how it fails to."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import burstwire as bw
from burstwire.group import _join
from burstwire.group._launcher import find_seat
from tests.support import groups
from tests.support.groups import Ranks, check, failure, free_address
from tests.support.peer import PATIENCE, wait_until


def errors_of(spawn, seats, **options):
    address, processes = free_address(), [spawn() for _ in seats]
    jobs = [
        process.start_in_main(
            failure, address, lambda address, seat=seat: groups.join(address, *seat, **options)
        )
        for process, seat in zip(processes, seats, strict=True)
    ]
    return [job.result()[:2] for job in jobs]


@pytest.mark.parametrize(
    ("seats", "cause"),
    [
        ([(0, 3), (1, 3), (1, 3)], "rank 1 is given twice"),
        ([(0, 2), (0, 2)], "rank 0 is given twice"),
        ([(0, 2), (1, 3)], "rank 0 has 2, and rank 1 has 3"),
    ],
)
def test_ranks_that_disagree_all_hear_why(spawn, seats, cause):
    for kind, text in errors_of(spawn, seats):
        assert (kind, cause in text) == ("ConfigError", True), text


def test_ranks_that_never_join_are_named(spawn):
    address, (first, other) = free_address(), (spawn(), spawn())
    waiting = first.start_in_main(groups.join, address, 0, 5)
    # The address is rank 0's once this has connected.
    bw.connect(address, wait=True).close()
    with pytest.raises(bw.Timeout, match="ranks 1, 3, 4 had not joined"):
        other.run(groups.join, address, 2, 5, timeout=1)
    with pytest.raises(bw.Timeout, match="ranks 1, 4 had not joined, and rank 2 came but gave up waiting"):
        other.run(groups.join, address, 3, 5, timeout=1)
    assert not waiting.done()
    with pytest.raises(bw.Timeout, match="rank 1 had not joined"):
        bw.Group(free_address(), rank=0, size=2, timeout=0.05)


def test_a_timeout_says_that_somebody_had_another_secret(spawn):
    address, first = free_address(), spawn()
    first.start_in_main(groups.join, address, 0, 3, secret=groups.SECRET)
    with pytest.raises(bw.AuthError):
        bw.Group(address, rank=1, size=3, secret="another", timeout=PATIENCE)
    with pytest.raises(
        bw.Timeout, match="rank 1 had not joined, and a client was refused because its secret"
    ):
        bw.Group(address, rank=2, size=3, secret=groups.SECRET, timeout=1)


def test_the_group_forms_if_the_last_rank_comes_as_another_runs_out_of_time(monkeypatch):
    address, others = free_address(), []

    def join(rank, timeout):
        with bw.Group(address, rank=rank, size=3, timeout=timeout) as group:
            group.barrier(timeout=PATIENCE)
            return group.rank

    class Late(bw.Selector):
        """Rank 0 admits rank 1, and then learns of rank 2 and of rank 1's timeout at once."""

        def select(self, *, timeout):
            select = super().select
            others.append(pool.submit(join, len(others) + 1, PATIENCE if others else 1))
            wait_until(lambda: len(select(timeout=0)) == len(others))
            return sorted(select(), key=lambda member: isinstance(member, bw.Connection))

    monkeypatch.setattr(_join, "Selector", Late)
    with ThreadPoolExecutor() as pool:
        assert [join(0, PATIENCE), *(other.result() for other in others)] == [0, 1, 2]


def test_a_silent_rank_0_is_named():
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(bw.Timeout, match="rank 0 had not joined"):
            bw.Group(f"127.0.0.1:{silent.getsockname()[1]}", rank=1, size=2, timeout=0.1)


def test_groups_follow_each_other_at_one_address(spawn, transport):
    def again(group, address):
        for _ in range(5):
            group.close()
            group = bw.Group(address, rank=group.rank, size=3, timeout=60, transport=transport)
            check(group, "all_reduce", "i4", 3)
        group.close()

    address = free_address()
    Ranks([spawn() for _ in range(3)], address, transport=transport).run(again, address)


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500", "node0:29501"),
        ("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=7", "127.0.0.1:8"),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", "127.0.0.1:2"),
        ("PMI_RANK=1 PMI_SIZE=4 MASTER_ADDR=[::1] MASTER_PORT=7", "[::1]:8"),
        ("SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_STEP_NODELIST=n[07-09,12],m1", "n07:2"),
    ],
)
def test_what_is_left_out_comes_from_the_launcher(variables, address):
    seat = find_seat(None, None, None, dict(each.split("=") for each in variables.split()))
    assert (str(seat.address)[: len(address)], seat.rank, seat.size) == (address, 1, 4)


@pytest.mark.parametrize(
    ("seat", "cause"),
    [
        (("127.0.0.1:7000", None, 2), "needs its rank"),
        ((None, 0, 2), "needs the address"),
        (("127.0.0.1:7000", 2, 2), "rank=2 is out of range"),
        (("127.0.0.1:7000", 0, 0), "size=0 is out of range"),
        (("127.0.0.1:7000", 0.5, 2), "whole number"),
        (("127.0.0.1:0", 0, 2), "must know rank 0's port"),
    ],
)
def test_a_bad_seat_is_refused(seat, cause):
    with pytest.raises(bw.ConfigError, match=cause):
        find_seat(*seat, {})


@pytest.mark.parametrize(
    ("option", "hint"), [("world_size", "takes that as `size`"), ("secret_file", "read the file")]
)
def test_an_option_that_is_known_from_elsewhere_is_explained(option, hint):
    with pytest.raises(bw.ConfigError, match=hint):
        bw.Group(free_address(), rank=0, **{option: 2})
