"""Loopback servers that speak enough of each hub's protocol for its real client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

QWEN = {"huggingface": ("Qwen/Qwen-7B", "main"), "modelscope": ("QWen/qwen-7b", "v1.0.0")}
SHARD = "model-00002-of-00003.safetensors"


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.gated = set()
        self.cut = set()  # Files whose connection drops half-way.
        self.garbled = {}  # How many more times a file is sent with the right size and wrong bytes.
        self.refused = {}  # The status with which a file is refused.
        self.stalled = set()  # Files whose connection falls silent half-way.
        self.hanging = False
        self.unserved = set()  # What a mirror lacks: "tree", "siblings" or "revision".
        self.requests, self.downloads = [], []
        self.stopped, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def publish(self, model_id, folder, revision=None, **more_files):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | more_files
        self.repositories.setdefault(model_id, {})[revision or self.RequestHandlerClass.default_revision] = files

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self.released.set()
            self.shutdown()
            self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.hanging:
            self.server.released.wait(20)
            # A final answer, since a dropped connection would have the client retry during later tests.
            self.reply(404, {"Code": 404, "Message": "not found"})
            return
        url = urlsplit(self.path)
        self.route(unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, sent=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def send_file(self, name, content, headers):
        if name in self.server.refused:
            return self.reply(self.server.refused[name], {"error": "no", "Message": "no"})
        if self.command == "GET":
            self.server.downloads.append(name)
            if self.server.garbled.get(name):
                self.server.garbled[name] -= 1
                content = content[:-8] + bytes(8)
            if name in self.server.stalled:
                self.reply(200, content, headers, len(content) // 2)
                return self.server.released.wait(60)
        start, status = 0, 200
        if match := re.fullmatch(r"bytes=(\d+)-\d*", self.headers.get("Range", "")):
            start, status = int(match[1]), 206
            headers = {**headers, "Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        if name in self.server.cut and self.command == "GET" and self.server.downloads.count(name) > 1:
            return self.reply(400, {"Message": "the line is down"})
        return self.reply(status, content[start:], headers, len(content) // 2 if name in self.server.cut else None)


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class HuggingFace(Handler):
    default_revision = "main"

    def route(self, path, query):
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?()", path) or re.fullmatch(
            r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path
        )
        model_id, action, revision, name = match.groups() if match else ("", "", "", "")
        if model_id not in self.server.repositories:
            return self.reply(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        revisions = self.server.repositories[model_id]
        files = {**{commit_of(files): files for files in revisions.values()}, **revisions}.get(revision or "main")
        if files is None:
            return self.reply(404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"})
        blob = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if (action or "revision") in self.server.unserved:
            return self.reply(404, "未找到".encode())
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(c), "oid": blob[n]} for n, c in files.items()]
            for entry in tree:
                if entry["path"].endswith((".safetensors", ".bin")):
                    checksum = hashlib.sha256(files[entry["path"]]).hexdigest()
                    entry["lfs"] = {"oid": checksum, "size": entry["size"], "pointerSize": 134}
            return self.reply(200, tree)
        if action != "resolve":
            siblings = [] if "siblings" in self.server.unserved else [{"rfilename": name} for name in files]
            return self.reply(200, {"id": model_id, "sha": commit_of(files), "siblings": siblings})
        if name not in files:
            return self.reply(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(files)})
        if model_id in self.server.gated and self.headers.get("Authorization") != "Bearer hf_allowed":
            return self.reply(401, {"error": "Access is restricted"}, {"X-Error-Code": "GatedRepo"})
        return self.send_file(name, files[name], {"ETag": f'"{blob[name]}"', "X-Repo-Commit": commit_of(files)})


class ModelScope(Handler):
    default_revision = "master"

    def route(self, path, query):
        match = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", path)
        files = match and self.server.repositories.get(match[1], {}).get(query.get("Revision", "master"))
        if not files:
            return self.reply(404, {"Code": 404, "Message": "not found", "Success": False})
        if match[1] in self.server.gated:
            return self.reply(403, {"Code": 403, "Message": "forbidden", "Success": False})
        if not match[2]:
            return self.send_file(query["FilePath"], files[query["FilePath"]], {})
        listing = [
            {"Path": name, "Name": name, "Type": "blob", "Size": len(body), "Sha256": hashlib.sha256(body).hexdigest()}
            for name, body in files.items()
        ]
        return self.reply(200, {"Code": 200, "Success": True, "Data": {"Files": listing}})
