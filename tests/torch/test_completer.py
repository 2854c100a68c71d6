"""The thread that completes the futures of asynchronous calls."""

import queue
import threading

from burstwire.torch._work import Completer, Work
from tests.support.peer import wait_until


def test_a_work_that_is_added_during_a_stop_completes():
    completer = Completer()
    stopping = threading.Thread(target=completer.stop)

    class Overtaken(queue.SimpleQueue):
        def put(self, work):
            if work:
                stopping.start()
                stopping.join(0.1)
            super().put(work)

    completer._works = Overtaken()
    wait_until(Work([], None, [], 1, completer).get_future().done)
    stopping.join()
