"""A loopback mock of the Hub's API, as far as the real huggingface_hub client needs it to push and to load."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Hub(ThreadingHTTPServer):
    """`files` maps a repository to its files' bytes. A commit to a repository named "forbidden" is refused."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.files, self.private = f"http://127.0.0.1:{self.server_port}", {}, {}

    def head(self, repo):
        return hashlib.sha1(repr(self.files[repo]).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api/models").strip("/").split("/")
        return "/".join(parts[:2]), "".join(parts[2:3]), "/".join(parts[4:])

    def do_GET(self):
        repo, action, name = self.route()
        if (files := self.server.files.get(repo)) is None:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        head = self.server.head(repo)
        if action in ("", "revision"):
            return self.reply({"id": repo, "sha": head, "siblings": [{"rfilename": name} for name in files]})
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": head} for n in files])
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=head)
        self.reply(files[name], ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=head)

    do_HEAD = do_GET

    def do_POST(self):
        hub, (repo, action, _) = self.server, self.route()
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"someone/{request['name']}"
            hub.files.setdefault(repo, {})
            hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            answer = {"url": f"{hub.address}/{repo}"}
        elif action == "preupload":
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif action == "commit":
            if repo.endswith("forbidden"):
                return self.reply({"error": "No write access"}, 403)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[repo][line["value"]["path"]]
            answer = {"commitUrl": f"{hub.address}/{repo}/commit/{hub.head(repo)}", "commitOid": hub.head(repo)}
        self.reply(answer)
