"""A stand-in for the Hub's buckets on loopback, with the routes that `huggingface_hub` calls.

The content of files goes through the real `hf_xet`, which the server points at a local folder.
"""

import json
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN, BUCKET = "hf_madeUpToken", "team/private"
_ROUTE = re.compile(r"(?:/api)?/buckets/([^/]+/[^/]+)/?([^/]*)/?(.*)")
_MOMENT = "2026-01-01T00:00:00.000Z"


class Hub(ThreadingHTTPServer):
    """It has one private bucket. `requests` lists the route of each request."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.hashes, self.contents, self.requests = folder, {}, {}, []
        self.endpoint, self.xet = f"http://127.0.0.1:{self.server_port}", f"local://{folder}/xet"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, path, xet_hash):
        from hf_xet import XetFileInfo
        from huggingface_hub.utils._xet import get_xet_session

        if xet_hash not in self.contents:
            copy = self.folder / uuid.uuid4().hex
            with get_xet_session().new_file_download_group(endpoint=self.xet) as group:
                group.start_download_file(XetFileInfo(xet_hash), str(copy))
            self.contents[xet_hash] = copy.read_bytes()
        self.hashes[path] = xet_hash

    def entries(self, wanted):
        return [
            {"type": "file", "path": path, "size": len(self.contents[it]), "xetHash": it, "uploadedAt": _MOMENT}
            for path, it in sorted(self.hashes.copy().items())
            if wanted(path)
        ]

    def tree(self, prefix, is_recursive):
        """The Hub matches a prefix as text, so `a` also finds `ab`."""
        found = {}
        for entry in self.entries(lambda path: path.startswith(prefix)):
            name, slash, _ = entry["path"][len(prefix) + 1 :].partition("/")
            if slash and not is_recursive:
                entry = {"type": "directory", "path": entry["path"][: len(prefix) + 1] + name}
            found[entry["path"]] = entry
        return list(found.values())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, route, path = found.groups() if (found := _ROUTE.fullmatch(url.path)) else (None, url.path, "")
        hub.requests.append(route)
        if bucket != BUCKET or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif route == "tree":
            self.answer(hub.tree(unquote(path), parse_qs(url.query.lower()).get("recursive") != ["false"]))
        elif route == "paths-info":
            self.answer(hub.entries(json.loads(body)["paths"].__contains__))
        elif route == "batch":
            for change in map(json.loads, body.splitlines()):
                hub.add(change["path"], change["xetHash"]) if "xetHash" in change else hub.hashes.pop(change["path"], 0)
            self.answer({"success": True})
        elif route == "resolve":
            self.send_file(hub.contents.get(hub.hashes.get(unquote(path))))
        elif route.startswith("xet-"):
            until = int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": hub.xet, "X-Xet-Access-Token": TOKEN, "X-Xet-Token-Expiration": until}
            self.answer({"casUrl": hub.xet, "accessToken": TOKEN, "exp": until}, 200, headers)
        else:
            self.answer({"id": bucket, "private": True, "createdAt": _MOMENT, "size": 0, "totalFiles": 0})

    do_POST = do_GET

    def send_file(self, content):
        if content is None:
            self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
        elif part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            self.answer(content[int(part[1]) : int(part[2] or len(content)) + 1], 206)
        else:
            self.answer(content)

    def answer(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
