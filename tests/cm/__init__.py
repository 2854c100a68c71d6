"""The connection manager: its table, its messages and its handshakes."""
