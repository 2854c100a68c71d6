"""Any message into `recv_frames`, against a reader that was written from docs/internals/wire.md."""

import struct

import pytest
from hypothesis import strategies as st

from tests.support.fuzzing import fuzz, mutate, mutations

MARK = b"\x89bwF"


def pack(frames, lens=None):
    lens = [*map(len, frames)] if lens is None else lens
    message = last = struct.pack(f"<4sI{len(lens)}Q", MARK, len(lens), *lens)
    for frame in frames:
        message, last = message + bytes(-len(last) % 64 if last else 64) + frame, frame
    return message


def unpack(message):
    """None if it is not frames."""
    count = int.from_bytes(message[4:8], "little")
    end = last = 8 + 8 * count
    if message[:4] != MARK or end > len(message):
        return None
    frames = []
    for length in struct.unpack_from(f"<{count}Q", message, 8):
        start = end + (-last % 64 if last else 64)
        end, last = start + length, length
        frames.append(message[start:end])
    return frames if end == len(message) else None


FRAMES = st.lists(st.binary(max_size=130) | st.sampled_from([bytes(64), b"x" * 70_000]), max_size=9)
LENS = st.lists(
    st.integers(0, 130) | st.integers(2**64 - 200, 2**64 - 1) | st.integers(0, 2**64 - 1), max_size=9
)
MESSAGES = st.one_of(
    st.builds(mutate, FRAMES.map(pack), mutations),
    st.builds(pack, FRAMES, LENS),
    st.binary(max_size=100).map(MARK.__add__),
)


def test_a_message_is_split_as_documented_or_stays(pair):
    near, far = pair

    def check(message):
        near.send(message)
        if (frames := unpack(message)) is None:
            with pytest.raises(ValueError, match=r"stays for recv"):
                far.recv_frames()
            assert far.recv() == message
        else:
            assert far.recv_frames() == frames
            near.send_frames(frames)
            assert far.recv() == pack(frames)

    fuzz(check, MESSAGES, examples=1000)


def test_an_endless_iterable_of_frames_is_refused(pair):
    with pytest.raises(ValueError, match="at most 1048576 frames"):
        pair[0].send_frames(iter(bytes, None))


@pytest.mark.parametrize("frames", [b"abc", {"a": b"b"}, memoryview(b"ab").cast("B", (2, 1))])
def test_one_buffer_or_a_dict_is_not_a_list_of_frames(pair, frames):
    with pytest.raises(TypeError, match="a list of buffers"):
        pair[0].send_frames(frames)
