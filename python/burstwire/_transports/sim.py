"""The simulated network of `burstwire.testing`: UDP with no kernel beneath it."""

from burstwire import _core
from burstwire._transports.udp import Udp


class Simulated(Udp):
    name = "sim"

    def mtu(self, route: _core.Route) -> int:
        return self._configured_mtu
