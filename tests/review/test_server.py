"""The review app answers only same-origin requests that have its token."""

import pytest

from tests.helpers.review import create_client, make_scored_rows, write_scores

ROUTES = ["", "label", "style.css", "rows", "export", "sample", "rows/0/cells"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """An in-process client, whose base URL has the valid token."""
    scores_path = tmp_path_factory.mktemp("server") / "scored.csv"
    return create_client(write_scores(scores_path, make_scored_rows(10)))


@pytest.mark.parametrize("route", ROUTES)
def test_route_is_served_with_content_security_policy(client, route):
    response = client.get(route)
    assert response.status_code == 200
    assert "default-src 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("prefix", ["", "wrong/", "token2/", "tokén/"])
def test_missing_or_invalid_token_returns_403(client, prefix, route):
    assert client.get(f"http://127.0.0.1:8000/{prefix}{route}").status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "example.test"},
        {"host": "localhost.example.test:8000"},
        {"origin": "http://127.0.0.1:9"},
        {"origin": "null"},
    ],
)
def test_other_host_or_origin_header_returns_403(client, headers):
    assert client.put("sample/0/answer?label=neutral", headers=headers).status_code == 403


def test_localhost_header_is_accepted_with_any_port(client):
    assert client.get("rows", headers={"host": "localhost:1234"}).status_code == 200


@pytest.mark.parametrize(
    "path", ["scored.csv", "%2e%2e/app.py", "static/style.css", "rows/-1/images/0"]
)
def test_path_without_route_returns_404(client, path):
    assert client.get(path).status_code == 404
