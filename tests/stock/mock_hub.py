"""As much of the Hugging Face hub as its client needs to download, on loopback."""

import hashlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
TOKEN = "hf_" + "t" * 20


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.downloads = {}, set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name, folder, branch="main"):
        """Returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions.setdefault(name, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        api, file = API.fullmatch(path), FILE.fullmatch(path)
        name, revision = (
            (api[1], api[3] or "main") if api else file.groups()[:2] if file else ("", "")
        )
        if name not in self.server.revisions:
            return self._send(404, X_Error_Code="RepoNotFound")
        if revision not in self.server.revisions[name]:
            return self._send(404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.revisions[name][revision]
        digests = {key: hashlib.sha1(content).hexdigest() for key, content in files.items()}
        if api and api[2] == "tree":
            entries = [
                {"type": "file", "path": key, "size": len(files[key]), "oid": digests[key]}
                for key in files
            ]
            return self._send(200, json.dumps(entries).encode())
        if api:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return self._send(200, json.dumps(info).encode())
        if name in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, X_Error_Code="GatedRepo")
        if file[3] not in files:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.server.downloads += [file[3]] * (self.command == "GET")
        return self._send(200, files[file[3]], ETag=digests[file[3]], X_Repo_Commit=commit)

    do_HEAD = do_GET
