"""Makes system calls fail in the calling process, as a container's profile or an old kernel would."""

import ctypes
import platform
import struct

_NUMBERS = {
    "x86_64": {"sendmsg": 46, "setsockopt": 54, "getsockopt": 55, "memfd_create": 319},
    "aarch64": {"sendmsg": 211, "setsockopt": 208, "getsockopt": 209, "memfd_create": 279},
}
_SECCOMP = {"x86_64": 317, "aarch64": 277}

SUPPORTED = platform.machine() in _NUMBERS

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ERRNO, _ALLOW = 0x00050000, 0x7FFF0000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _ALL_THREADS = 38, 1, 1


def refuse(call, code, arguments=None):
    """From now on `call` does nothing and fails with errno `code`; with 0 it seems to succeed.

    `arguments` maps positions to the values that they must have for this to apply.
    """
    # Offsets into the kernel's `struct seccomp_data`.
    tests = [(0, _NUMBERS[platform.machine()][call])]
    tests += [(16 + 8 * position, value) for position, value in (arguments or {}).items()]
    program = []
    for index, (offset, value) in enumerate(tests):
        to_allow = 2 * (len(tests) - index) - 1
        program += [(_LOAD, 0, 0, offset), (_JUMP_IF_EQUAL, 0, to_allow, value)]
    program += [(_RETURN, 0, 0, _ERRNO | code), (_RETURN, 0, 0, _ALLOW)]

    steps = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(steps))
    libc, long = ctypes.CDLL(None, use_errno=True), ctypes.c_long
    libc.prctl(_PR_SET_NO_NEW_PRIVS, long(1), long(0), long(0), long(0))
    if libc.syscall(long(_SECCOMP[platform.machine()]), long(_SET_MODE_FILTER), long(_ALL_THREADS), header):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
