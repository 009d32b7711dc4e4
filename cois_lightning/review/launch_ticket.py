"""A single-use URL that opens the page in a browser without the token on its command line.

Other accounts can read a command line. A redirect file would be no alternative, since a sandboxed
browser (Snap, Flatpak) can't read a private temporary directory.
"""

import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path

_LIFETIME_SECONDS = 120
_TICKET_BYTES = 16
_ROOT_USER_ID = 0
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


class LaunchTicket:
    """A random URL path that is valid once, briefly and, on Linux, for this account only.

    Attributes:
        path: The URL path to open in the browser.
    """

    def __init__(self) -> None:
        self.path = f"/launch/{secrets.token_hex(_TICKET_BYTES)}"
        self._expiry_time = time.monotonic() + _LIFETIME_SECONDS
        self._is_used = False

    def redeem(self, path: bytes, client_port: int, server_port: int) -> bool:
        """Check a request against the ticket, and invalidate the ticket if they match.

        Args:
            path: The raw path of the request.
            client_port: The connection's source port, which identifies the client's account.
            server_port: The port that the server listens on.

        Returns:
            Whether the request is the ticket's one valid use.
        """
        if self._is_used or time.monotonic() > self._expiry_time:
            return False
        if not secrets.compare_digest(path, self.path.encode()):
            return False
        if _is_other_account(client_port, server_port):
            return False
        self._is_used = True
        return True


def _is_other_account(client_port: int, server_port: int) -> bool:
    """Return whether Linux lists the client's socket under another account.

    Root is exempt: it can read the token anyway, and relays Windows's connections under WSL.
    """
    if sys.platform != "linux":
        return False
    owner_ids = set()
    for table_path in _SOCKET_TABLES:
        with suppress(OSError):
            for line in table_path.read_text().splitlines()[1:]:
                _, local_address, remote_address, _, _, _, _, user_id, *_ = line.split()
                # An address ends with its port, as four hexadecimal digits.
                ports = (local_address[-4:], remote_address[-4:])
                if ports == (f"{client_port:04X}", f"{server_port:04X}"):
                    owner_ids.add(int(user_id))
    return bool(owner_ids - {_ROOT_USER_ID, os.geteuid()})
