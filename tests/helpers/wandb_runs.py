"""Read offline W&B runs, and mock the W&B server on loopback."""

import json
import re
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb.proto.wandb_internal_pb2 import Record

MOCK_API_KEY = "a" * 40

# The LevelDB log format: blocks of fragments, each with a checksum, a length and a type.
_FILE_HEADER_SIZE = 7
_BLOCK_SIZE = 32768
_FRAGMENT_HEADER = struct.Struct("<IHB")
_FULL_FRAGMENT = 1
_LAST_FRAGMENT = 4


class OfflineRun:
    """What a run logged with `logger=offline`.

    Attributes:
        record: The protobuf `RunRecord`, with the run's name and group.
        config: The logged config.
        history: The logged values of each step.
        summary: The final summary values.
    """

    def __init__(self, run):
        (path,) = run.directory.glob("wandb/offline-run-*/*.wandb")
        records = list(_iter_records(path.read_bytes()))
        self.record = next(record.run for record in records if record.HasField("run"))
        self.config = _decode_items(self.record.config.update)
        self.history = [
            _decode_items(record.history.item) for record in records if record.HasField("history")
        ]
        self.summary = {}
        for record in records:
            self.summary |= _decode_items(record.summary.update)


def _iter_records(data):
    """Yield the protobuf records in the content of a .wandb file."""
    offset = _FILE_HEADER_SIZE
    payload = b""
    while offset + _FRAGMENT_HEADER.size <= len(data):
        remaining_block_size = _BLOCK_SIZE - offset % _BLOCK_SIZE
        if remaining_block_size < _FRAGMENT_HEADER.size:
            offset += remaining_block_size
            continue
        _, length, fragment_type = _FRAGMENT_HEADER.unpack_from(data, offset)
        offset += _FRAGMENT_HEADER.size
        payload += data[offset : offset + length]
        offset += length
        if fragment_type in (_FULL_FRAGMENT, _LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""


def _decode_items(items):
    """Return protobuf key-value items as a dictionary, with nested keys joined by dots."""
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _build_response(request):
    """Return the response to a request of a run, or to one that saves a view of project `cois`."""
    if "query" not in request:  # a run's stream of metrics
        return {}
    query = request["query"]
    if re.search("Artifact|createRunFiles", query):
        return {"errors": [{"message": "this server stores no files"}]}
    if "upsertBucket" in query:
        project = {"id": "3", "name": "cois", "entity": {"id": "1", "name": "lab"}}
        bucket = {"id": "4", "name": request["variables"].get("name"), "project": project}
        return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
    if "upsertView" in query:
        view = request["variables"]
        if view["projectName"] != "cois":
            return {"errors": [{"message": "project not found"}]}
        return {"data": {"upsertView": {"view": {"id": "2", "name": view["name"]}}}}
    return {"data": {"viewer": {"id": "1", "entity": "lab", "username": "me", "flags": "{}"}}}


class _MockWandbHandler(BaseHTTPRequestHandler):
    """Record each request in `server.requests`, and respond with `_build_response`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(_build_response(request)).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_wandb():
    """Yield a running mock server, with its `url` and the list of received `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _MockWandbHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
