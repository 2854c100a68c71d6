"""The connection manager, after DAPL's: handshakes over the endpoint's own datagrams."""

__all__: list[str] = []
