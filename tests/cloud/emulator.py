"""gcp-storage-emulator, behind a front that adds what it leaves out and lets tests interfere.

It ignores conditions on an object's generation, does not say which generation it sends, and stores
half an upload. Cloud Storage does none of these, and both TensorStore and jaxroll rely on that.
It also lacks pages of listings, and a bucket's layout.
"""

import io
import json
import re
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlparse
from urllib.request import Request, urlopen

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

BUCKET = "runs"


class Emulator(ThreadingHTTPServer):
    """`hook(method, name)` sees each request first, and may block or return a status to fail with.

    `after(method, name)` follows each change, before any other request. If it returns a status, the
    client gets that, as when an answer is lost. `is_stalled(request)` comes before even the body is
    read, and leaves the request without an answer until `reset`.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.RLock()
        self.ended = threading.Event()
        self.reset()

    def reset(self):
        with self.lock:
            self.ended.set()
            self.ended = threading.Event()
            self.is_stalled = lambda request: False
            self.location_type, self.page_size = "region", 1000
            self.hook = self.after = lambda method, name: None
            self.storage = Storage(use_memory_fs=True)
            self.storage._write_config_to_file = lambda: None  # It is quadratic, and never read.
            buckets.create_bucket(BUCKET, self.storage)
            self.storage.buckets[BUCKET]["softDeletePolicy"] = {"retentionDurationSeconds": 0}

    def objects(self, url):
        """Returns the bytes of every object below a folder, by relative name."""
        prefix = url.removeprefix(f"gs://{BUCKET}/") + "/"
        with self.lock:
            names = [x for x in self.storage.objects.get(BUCKET, {}) if x.startswith(prefix)]
            return {x.removeprefix(prefix): self.storage.get_file(BUCKET, x) for x in names}

    def upload(self, url, objects):
        """Puts what `objects` returned below another folder, and returns that."""
        for name, data in objects.items():
            name = quote(f"{url}/{name}".removeprefix(f"gs://{BUCKET}/"), safe="")
            address = f"{self.url}/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={name}"
            urlopen(Request(address, data, {"Content-Type": "application/octet-stream"})).close()
        return url

    def handle_error(self, request, client_address):
        """Killed clients leave broken connections."""


class Handler(server.RequestHandler):
    def __init__(self, request, address, emulator):
        super().__init__(emulator.storage, request, address, emulator)

    def answer(self):
        if self.server.is_stalled(self):
            return self.server.ended.wait()
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        url = urlparse(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        path = url.path.partition("/rewriteTo/")[0]  # A copy goes by the name of its source.
        name = unquote(path.partition("/o/")[2]) or query.get("name")
        if query.get("uploadType") == "multipart":
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
        name = name or query.get("prefix", "")
        if status := self.server.hook(self.command, name):
            return self.refuse(status)
        if url.path.startswith("/computeMetadata"):
            return self.refuse(404)
        if url.path.endswith("/storageLayout"):
            return self.send(200, {"locationType": self.server.location_type})
        if self.command == "GET" and url.path == f"/storage/v1/b/{BUCKET}/o":
            return self.send(200, self.page(query))
        client, self.rfile, self.wfile = self.wfile, io.BytesIO(body), io.BytesIO()
        with self.server.lock:
            found = self.storage.objects.get(BUCKET, {}).get(name)
            self.generation = found["generation"] if found else "0"
            if found is None and self.command != "POST":
                query = {}
            if query.get("ifGenerationMatch", self.generation) != self.generation:
                status = 412
            elif query.get("ifGenerationNotMatch") == self.generation:
                status = 304
            elif query.get("sourceGeneration", self.generation) != self.generation:
                status = 404
            else:
                server.Router(self).handle(self.command)
                status = self.command != "GET" and self.server.after(self.command, name)
        response, self.wfile = self.wfile.getvalue(), client
        return self.refuse(status) if status else client.write(response)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def page(self, query):
        with self.server.lock:
            items, prefixes = self.storage.get_file_list(
                BUCKET, query.get("prefix"), query.get("delimiter")
            )
        size = min(self.server.page_size, int(query.get("maxResults", 1000)))
        names = sorted([x["name"] for x in items] + prefixes)
        names = [x for x in names if x > query.get("pageToken", "")]
        return {
            "kind": "storage#objects",
            "items": [x for x in items if x["name"] in names[:size]],
            "prefixes": [x for x in prefixes if x in names[:size]],
        } | ({"nextPageToken": names[size - 1]} if names[size:] else {})

    def end_headers(self):
        self.send_header("x-goog-generation", getattr(self, "generation", "0"))
        super().end_headers()

    def refuse(self, status):
        reasons = {401: "Anonymous caller does not have storage.objects.list access"}
        error = {"code": status, "message": reasons.get(status, self.responses[status][0])}
        self.send(status, {"error": error})

    def send(self, status, content):
        body = b"" if status == 304 else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
