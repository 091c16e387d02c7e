"""What the tests with a Hub of their own share."""

import base64
import hashlib
import http.server
import json
import os
import re
import threading

# A fresh process, since the Hub's client reads its address on import. It takes a command from each line.
COMMANDS = """
import json, os, sys
from truestep.cli.main import main
from truestep.loop import signals
codes = os.fdopen(os.dup(1), "w", 1)
os.dup2(2, 1)
for line in sys.stdin:
    with signals.deferred():  # so that the next command knows nothing of a signal
        print(main(json.loads(line)), file=codes)
"""


class QuietHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Hub(QuietHandler):
    """One repository, me/run, which the token `writer` can write and `reader` can read."""

    def do_POST(self):
        hub, path, headers = self.server, self.path.partition("?")[0], {}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 200, {"id": "me/run", "private": hub.private, "sha": "a" * 40}
        writes = self.command == "POST" or path.endswith("/write")
        if self.headers.get("Authorization") not in ("Bearer writer", *["Bearer reader"] * (not writes)):
            status, answer = 403, {"error": "No access"}
        elif path == "/api/repos/create":
            status, answer = 200 if hub.private is None else 409, {"url": f"{hub.url}/me/run"}
            asked = json.loads(body)
            hub.private = hub.private or (
                status == 200 and (asked.get("private") or asked.get("visibility") == "private")
            )
        elif "/tree/" in path:
            answer = [
                {"type": "file", "path": name, "size": len(own), "oid": "b" * 40} for name, own in hub.files.items()
            ]
        elif "/resolve/" in path and path.rpartition("/")[2] not in hub.files:
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}
        elif "/resolve/" in path:
            answer = hub.files[path.rpartition("/")[2]]
            headers = {"ETag": hashlib.sha1(answer).hexdigest(), "X-Repo-Commit": "a" * 40}
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            answer = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
        elif "/commit/" in path and hub.fault:
            status, answer = 400, {"error": hub.fault()}
        elif "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            answer = {"commitUrl": f"{hub.url}/me/run/commit/{'a' * 40}", "commitOid": "a" * 40}
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content), "Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST


def start_hub(folder):
    """The server, and the environment of a process that knows no other Hub."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.private, server.files, server.fault = f"http://127.0.0.1:{server.server_port}", None, {}, None
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not re.match("hf_|.*_proxy", name.lower())}
    return server, environment | {"HF_ENDPOINT": server.url, "HF_HOME": folder / "hf", "HF_HUB_DISABLE_XET": "1"}
