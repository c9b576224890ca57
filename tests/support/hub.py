"""A Hugging Face Hub on loopback, with one repository, for the hub's real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "owner/name"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.downloaded = []
        self.refusal = None  # the status and headers that every file gets
        self.is_down = False

    def push(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if hub.is_down:
            return self.reply(status=502)
        if not (match := re.fullmatch(route, self.path.partition("?")[0])):
            return self.reply(status=404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = hub.branches.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self.send_file(commit, name, files[name])
        if action == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
        else:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(json.dumps(listing).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, data):
        if self.server.refusal:
            return self.reply(b"", *self.server.refusal)
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self.reply(data, headers={"X-Repo-Commit": commit, "ETag": _digest(data)})

    def reply(self, body=b"", status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
