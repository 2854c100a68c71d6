"""The other end of a test: a process, or a thread, that runs small functions on request.

    with Process() as peer:
        listener = peer.run(bw.listen, "127.0.0.1:0")  # stays there; we get a stand-in
        job = peer.start(lambda: listener.accept().recv())
        bw.connect(listener.address).send(b"hello")
        assert job.result() == b"hello"

Plain data and exceptions come back by value. Anything else comes back as a `Remote`, which forwards
attribute reads and method calls, and turns into the real object in a function sent to its process.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).resolve().parents[2]

#: Seconds after which a wait counts as a hang.
PATIENCE = 30.0

_PLAIN = (type(None), bool, int, float, str, bytes, bytearray)
_PR_SET_PDEATHSIG = 1

# In a peer process: what the stand-ins refer to.
_objects = {}
_keys = itertools.count()


class PeerDied(Exception):
    """The process ended before it answered."""


class Job:
    """A call in progress."""

    def __init__(self, patience):
        self._patience = patience
        self._finished = threading.Event()

    def finish(self, value, error):
        self._value, self._error = value, error
        self._finished.set()

    def done(self, within=0):
        return self._finished.wait(within)

    def result(self, timeout=None):
        __tracebackhide__ = True
        timeout = self._patience if timeout is None else timeout
        if not self.done(timeout):
            raise AssertionError(f"the call had not returned after {timeout} s")
        if self._error is not None:
            raise self._error
        return self._value


class Local:
    """The interface of `Process`, in this process."""

    def __init__(self, patience=PATIENCE):
        self.patience = patience

    def run(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)

    def start(self, function, /, *args, **kwargs):
        job = Job(self.patience)
        call = functools.partial(function, *args, **kwargs)
        threading.Thread(target=lambda: job.finish(*_attempt(call)), daemon=True).start()
        return job


class Process:
    """A Python process. `prefix` is a command that runs it, such as `namespace.command()`."""

    def __init__(self, prefix=(), *, env=None, patience=PATIENCE):
        self.patience = patience
        self._jobs, self._numbers, self._lock = {}, itertools.count(), threading.Lock()
        self._ended = False
        ours, theirs = socket.socketpair()
        with theirs:
            program = f"from {__name__} import serve; serve({theirs.fileno()})"
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-X", "faulthandler", "-c", program],
                cwd=ROOT,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self._socket = ours
        self._pipe = Connection(os.dup(ours.fileno()))
        self._reader = threading.Thread(target=self._read_answers, daemon=True)
        self._reader.start()

    def run(self, function, /, *args, **kwargs):
        """Call `function` in the process's main thread, and wait for it."""
        __tracebackhide__ = True
        return self.start_in_main(function, *args, **kwargs).result()

    def start(self, function, /, *args, **kwargs):
        """Call `function` in a new thread of the process."""
        return self._submit(functools.partial(function, *args, **kwargs), threaded=True)

    def start_in_main(self, function, /, *args, **kwargs):
        """Like `run`, without the wait. Later requests queue behind this one."""
        return self._submit(functools.partial(function, *args, **kwargs), threaded=False)

    def stop(self):
        """Freeze the process. On return none of its threads runs."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def interrupt(self):
        self._process.send_signal(signal.SIGINT)

    def begin_exit(self):
        """Let the interpreter end normally, with every object still open."""
        self._socket.shutdown(socket.SHUT_WR)

    def wait(self):
        return self._process.wait(self.patience)

    def alive(self):
        return self._process.poll() is None

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        # A forked child may still hold the other end.
        self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._pipe.close()
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _submit(self, call, threaded):
        job, number, body = Job(self.patience), next(self._numbers), cloudpickle.dumps(call)
        self._jobs[number] = job
        with self._lock:
            if self._ended:
                raise PeerDied(f"process {self.pid} has ended")
            self._pipe.send((number, threaded, body))
        return job

    def _read_answers(self):
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, value, error = self._pipe.recv()
                value = _map_leaves(value, lambda leaf: leaf.bind(self) if type(leaf) is Remote else leaf)
                self._jobs.pop(number).finish(value, error)
        with self._lock:
            self._ended = True
        for job in list(self._jobs.values()):
            job.finish(None, PeerDied(f"process {self.pid} ended during the call"))


class Reusable:
    """Holds one `Process`, and replaces it when it has died or been discarded."""

    def __init__(self):
        self._process = None

    def get(self, patience):
        if self._process is None or not self._process.alive():
            self.close()
            self._process = Process()
        self._process.patience = patience
        return self._process

    def close(self):
        if self._process is not None:
            self._process.close()
            self._process = None


class Remote:
    """Stands in for an object in a `Process`."""

    def __init__(self, key, process=None):
        self._key, self._process = key, process

    def bind(self, process):
        return Remote(self._key, process)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self._process.run(getattr, self, name)

    def __call__(self, *args, **kwargs):
        __tracebackhide__ = True
        return self._process.run(self, *args, **kwargs)

    def __reduce__(self):
        if self._process is None:
            return Remote, (self._key,)
        return _look_up, (self._key,)


def forget():
    """In a peer process: let go of every object that has a stand-in."""
    _objects.clear()


def wait_until(condition, patience=PATIENCE):
    __tracebackhide__ = True
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition did not hold within {patience} s")
        time.sleep(0.005)


def _look_up(key):
    return _objects[key]


def _map_leaves(value, function):
    if type(value) in (list, tuple, set):
        return type(value)(_map_leaves(item, function) for item in value)
    if type(value) is dict:
        return {key: _map_leaves(item, function) for key, item in value.items()}
    return function(value)


def _export(value):
    if type(value) in _PLAIN:
        return value
    # Each read of a method makes a new object, and these would pile up.
    key = (id(value.__self__), id(value.__func__)) if inspect.ismethod(value) else next(_keys)
    _objects[key] = value
    return Remote(key)


def _attempt(call):
    try:
        return call(), None
    except SystemExit:
        raise
    except BaseException as error:
        return None, error


def _portable(error):
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        return AssertionError(trace)
    error.add_note(f"In process {os.getpid()}:\n{trace}")
    return error


def serve(fd):
    # Even a frozen peer must not outlive the test run.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipe, lock = Connection(fd), threading.Lock()

    def answer(number, body):
        value, error = _attempt(lambda: pickle.loads(body)())
        reply = number, _map_leaves(value, _export), None if error is None else _portable(error)
        with lock:
            pipe.send(reply)

    while True:
        try:
            number, threaded, body = pipe.recv()
        except EOFError:
            return
        if threaded:
            threading.Thread(target=answer, args=(number, body), daemon=True).start()
        else:
            answer(number, body)
