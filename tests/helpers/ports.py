"""Allocate TCP ports on loopback."""

import socket


def find_free_port():
    """Return a port that is unused on 127.0.0.1, as a string."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
