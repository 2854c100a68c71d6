"""iceoryx2: publish and subscribe over shared memory."""

import ctypes
import os

import iceoryx2 as iox

from benches.compare.libraries.channel import Channel
from benches.compare.libraries.sockets import Unix


class Iceoryx(Channel):
    """Polled and pinned, with a service for each direction and size, and back-pressure in place of loss.

    Messages are copied in and out, as the work is to move one process's buffer into the other's.
    """

    def __init__(self, end):
        end.pin()
        iox.set_log_level(iox.LogLevel.Error)
        self.control = Unix(end)
        self.tell, self.hear = self.control.tell, self.control.hear
        self.leads, self.name = end.address is not None, end.address or f"bench-{os.getpid()}"
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self.node, self.services = builder.create(iox.ServiceType.Ipc), 0

    def _service(self, direction, size):
        return (
            self.node.service_builder(iox.ServiceName.new(f"{self.name}/{self.services}/{direction}"))
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_borrowed_samples(1)
            .subscriber_max_buffer_size(min(1024, max(2, (4 << 20) // size)))
            .enable_safe_overflow(False)
            .open_or_create()
        )

    def prepare(self, size):
        self.services += 1
        if self.leads:  # One end at a time, so that they do not race to create a service.
            self.hear()
        publisher = (
            self._service(self.leads, size)
            .publisher_builder()
            .initial_max_slice_len(size)
            .backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
            .create()
        )
        receive = self._service(not self.leads, size).subscriber_builder().create().receive
        if not self.leads:
            self.tell(bytes(8))

        # The compiled methods, without the Python frames that check their types.
        loan = getattr(publisher, "__loan_slice_uninit")
        assume_init = getattr(iox.SampleMutUninit, "__assume_init")
        copy, string_at, view = ctypes.memmove, ctypes.string_at, (ctypes.c_char * size).from_buffer

        def send(message):
            sample = loan(size)
            copy(sample.payload_ptr, message if type(message) is bytes else view(message), size)
            assume_init(sample).send()

        def recv():
            while (sample := receive()) is None:
                pass
            return string_at(sample.payload_ptr, size)

        def recv_into(buffer):
            while (sample := receive()) is None:
                pass
            copy(view(buffer), sample.payload_ptr, size)
            return size

        self.send, self.recv, self.recv_into = send, recv, recv_into

    def close(self):
        # Dropping the ports and the node removes their files.
        del self.send, self.recv, self.recv_into, self.node
        self.control.close()
