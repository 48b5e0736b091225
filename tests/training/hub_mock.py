"""A loopback mock of the Hub's API, as far as the real huggingface_hub client needs it to push and to load."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Hub(ThreadingHTTPServer):
    """`files` maps a repository to its files' bytes. A commit to a repository named "forbidden" is refused.

    A repository named "secret" is served only with a token, and a card with the licence "nonsense" is refused.

    `branches` holds those of (repository, branch) for all but main, and `commits` those of each commit ever served.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.files, self.private = f"http://127.0.0.1:{self.server_port}", {}, {}
        self.branches, self.commits = {}, {}

    def at(self, repo, revision):
        if revision in ("", "main"):
            return self.files[repo]
        return self.branches.get((repo, revision), self.commits.get(revision))

    def commit_of(self, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = dict(files)
        return commit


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
        return "/".join(parts[:2]), "".join(parts[2:3]), "".join(parts[3:4]), "/".join(parts[4:])

    def do_GET(self):
        hub, (repo, action, revision, name) = self.server, self.route()
        if repo not in hub.files or (repo.endswith("secret") and "Authorization" not in self.headers):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if (files := hub.at(repo, revision)) is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        head = hub.commit_of(files)
        if action in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply({"id": repo, "sha": head, "private": hub.private.get(repo), "siblings": siblings})
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": head} for n in files])
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=head)
        self.reply(files[name], ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=head)

    do_HEAD = do_GET

    def do_POST(self):
        hub, (repo, action, revision, _) = self.server, self.route()
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"someone/{request['name']}"
            hub.files.setdefault(repo, {})
            hub.private.setdefault(repo, bool(request.get("private")) or request.get("visibility") == "private")
            answer = {"url": f"{hub.address}/{repo}"}
        elif self.path == "/api/validate-yaml" and "license: nonsense" in json.loads(body)["content"]:
            return self.reply({"errors": [{"message": "No such licence"}]}, 400)
        elif action == "branch":
            hub.branches.setdefault((repo, revision), dict(hub.files[repo]))
        elif action == "preupload":
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif action == "commit":
            if repo.endswith("forbidden"):
                return self.reply({"error": "No write access"}, 403)
            files = hub.at(repo, revision)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = hub.commit_of(files)
            answer = {"commitUrl": f"{hub.address}/{repo}/commit/{commit}", "commitOid": commit}
        self.reply(answer)
