"""TCP, on the number of the UDP port. Each connection has a socket, which can carry its handshake too."""

import errno
import os

from burstwire import _core, _log
from burstwire._interrupts import let_through
from burstwire.cm.messages import Field, Kind, Message
from burstwire.cm.session import Session
from burstwire.cm.transport import Carrier, Unusable
from burstwire.errors import BindError

_HINTS = {
    errno.ECONNREFUSED: "nothing listens on that port for TCP, or a firewall rejects TCP to it",
    errno.ECONNRESET: "whatever has that TCP port of {ip} hung up without a word, so it is not burstwire",
    errno.EHOSTUNREACH: "there is no route to {ip}, or that host is down, or a firewall rejects TCP to it",
    errno.EINVAL: "this endpoint's own address cannot reach it; bind to a wildcard, or use burstwire.connect",
    errno.ENETUNREACH: "the network of {ip} is unreachable, or a firewall rejects TCP to it",
    errno.EPROTO: "whatever has that TCP port of {ip} is not burstwire",
    errno.ETIME: "whatever has that TCP port of {ip} says nothing: it is not burstwire, is stopped, "
    "or has no descriptor left",
    errno.ETIMEDOUT: "{ip} does not answer on that TCP port",
}


class Tcp(Carrier):
    name = "tcp"
    medium = "TCP"
    silence_hint = "its TCP port open"

    def __init__(
        self,
        core: _core.Endpoint,
        own: _core.Route,
        mtu: int,
        port: _core.TcpPort | OSError | None,
        *,
        asked_for: bool,
    ) -> None:
        """`port` is what came of binding, or None on an endpoint that takes no connections by IP."""
        self._core, self._mtu, self._port, self._asked_for = core, mtu, port, asked_for
        self._own_port = b"" if own.is_ib else own.socket_address[1].to_bytes(2, "little")
        self._why_not_listening: str | None = "it does not listen on TCP"
        if asked_for:
            self._start_listening()  # So that a client learns which service is missing, as it would by UDP.

    def _start_listening(self) -> None:
        if isinstance(port := self._port, _core.TcpPort):
            # The manager's thread may get a request before `listen_tcp` has returned.
            before, self._why_not_listening = self._why_not_listening, None
            try:
                self._core.listen_tcp(port)
            except OSError as error:
                self._why_not_listening = before
                let_through(error)
                self._port = OSError(error.errno, error.strerror)

    def listen(self, address: str) -> None:
        self._start_listening()
        if isinstance(error := self._port, OSError):
            if self._asked_for:
                raise BindError(error.errno, f"cannot listen on {address} by TCP: {error.strerror}")
            cause = "another program has it" if error.errno == errno.EADDRINUSE else error.strerror
            self._port, self._why_not_listening = None, f"its TCP port could not be opened: {cause}"
            _log.warning("the listener on %s passes TCP over, since %s", address, self._why_not_listening)

    def obstacle(self, route: _core.Route | None) -> str | None:
        return "the address is on the fabric" if route is not None and route.is_ib else None

    def offer(self, session: Session) -> None:
        if not session.route.is_ib:
            session.pending.message.fields[Field.PORT] = self._own_port

    def origin(self, source: _core.Route, request: Message) -> _core.Route:
        # The socket's own port means nothing to the client's program.
        ip, port, scope_id = source.socket_address
        return _core.Route.ip(ip, int.from_bytes(request.get(Field.PORT)[:2], "little") or port, scope_id)

    def screen(self, message: Message) -> None:
        if message.kind is Kind.REQ and self._why_not_listening:
            raise Unusable(self._why_not_listening)

    def carries(self, route: _core.Route) -> bool:
        return route.is_tcp

    def stand_in(self, route: _core.Route, id: int) -> _core.Route | None:
        return None if route.is_ib else route.over_tcp(id)

    def prove(self, session: Session) -> tuple[_core.Route, dict[int, bytes]]:
        return session.route.over_tcp(session.id), {}

    def is_final(self, code: int) -> bool:
        # The next retry opens another socket, in place of one that a listener has shed or that got no answer.
        return code not in (errno.ECONNABORTED, errno.ETIMEDOUT)

    def explain(self, route: _core.Route, code: int) -> str:
        hint = _HINTS.get(code, f"no TCP socket to it could be opened: {os.strerror(code)}")
        return hint.format(ip=route.socket_address[0])

    def mtu(self, route: _core.Route) -> int:
        return self._mtu

    def mtu_ladder(self, session: Session) -> tuple[int, ...]:
        return (session.pending.limits.mtu,)

    def close(self) -> None:
        if isinstance(self._port, _core.TcpPort):
            self._port.close()
