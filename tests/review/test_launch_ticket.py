"""The browser is launched with a single-use URL that does not contain the token."""

import sys
import time

import httpx
import pytest

from cois_lightning.review.launch_ticket import LaunchTicket
from tests.helpers.review import launch_with_fake_browser

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")


def test_launch_url_redirects_to_label_screen_once(tmp_path):
    with (
        launch_with_fake_browser(tmp_path) as (url, launch_url),
        httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as client,
    ):
        token = url.split("/")[-2]
        assert token not in launch_url
        assert client.get(launch_url[:-1]).status_code == 403
        assert client.get(launch_url).url == f"{url}label"
        assert client.get(launch_url).status_code == 403


def test_launch_ticket_expires(monkeypatch):
    ticket = LaunchTicket()
    expired_time = time.monotonic() + 121
    monkeypatch.setattr(time, "monotonic", lambda: expired_time)
    assert not ticket.redeem(ticket.path.encode(), client_port=1, server_port=2)
