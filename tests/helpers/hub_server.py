"""An in-memory Hugging Face Hub on loopback, with the endpoints that upload and download files."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_test"


@dataclass
class Repository:
    """A repository's visibility, and the files of each commit by its hash, oldest first."""

    private: bool
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        """The hash of the latest commit."""
        return list(self.commits)[-1]

    @property
    def files(self):
        """The content of each file of the latest commit, by name."""
        return self.commits[self.head] if self.commits else {}

    def add_commit(self, files):
        """Add or replace `files`, and return the repository."""
        self.commits[f"{len(self.commits) + 1:040x}"] = self.files | files
        return self


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serve `server.repositories`, and record each request in `server.requests`."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send_json({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            self.create_repository(json.loads(body))
        elif self.path == "/api/validate-yaml":
            self.send_json({})
        elif match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", self.path):
            self.handle_repository_request(*match.groups(), body)
        else:
            self.send_file(*re.fullmatch("/(.+)/resolve/(.+)/(.+)", self.path).groups())

    do_GET = do_HEAD = do_POST = handle_request

    def create_repository(self, options):
        name = f"{options['organization']}/{options['name']}"
        exists = name in self.server.repositories
        if not exists:
            repository = Repository(private=options.get("visibility") == "private")
            self.server.repositories[name] = repository.add_commit({".gitattributes": b""})
        self.send_json({"url": f"{constants.ENDPOINT}/{name}"}, 409 if exists else 200)

    def handle_repository_request(self, name, action, body):
        repository = self.server.repositories[name]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_json({"files": [file | mode for file in json.loads(body)["files"]]})
        elif action == "commit":
            _header, *files = [json.loads(line)["value"] for line in body.splitlines()]
            repository.add_commit(
                {file["path"]: base64.b64decode(file["content"]) for file in files}
            )
            url = f"{constants.ENDPOINT}/{name}/commit/{repository.head}"
            self.send_json({"commitUrl": url, "commitOid": repository.head})
        else:
            siblings = [{"rfilename": file_name} for file_name in repository.files]
            self.send_json(
                {
                    "id": name,
                    "private": repository.private,
                    "sha": repository.head,
                    "siblings": siblings,
                }
            )

    def send_file(self, name, revision, file_name):
        repository = self.server.repositories.get(name)
        if not repository:
            return self.send_content(b"", 404, {"X-Error-Code": "RepoNotFound"})
        commit = repository.head if revision == "main" else revision
        if commit not in repository.commits:
            return self.send_content(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        content = repository.commits[commit].get(file_name)
        if content is None:
            return self.send_content(b"", 404, {"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return self.send_content(content, 200, headers)

    def send_json(self, content, status_code=200):
        headers = {"Content-Type": "application/json"}
        self.send_content(json.dumps(content).encode(), status_code, headers)

    def send_content(self, content, status_code, headers):
        self.send_response(status_code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def configure_hub_client(monkeypatch, port, cache_directory):
    """Direct huggingface_hub to a loopback `port`, with its cache in `cache_directory`."""
    url = f"http://127.0.0.1:{port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Start an empty hub, log huggingface_hub in to it, and yield the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.repositories = {}
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        configure_hub_client(monkeypatch, server.server_port, cache_directory)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        try:
            yield server
        finally:
            server.shutdown()
