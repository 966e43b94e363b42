"""Uploads to an S3 server that takes its time over large objects."""

import io
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollyard.storage import bucket


class SlowToCopy(BaseHTTPRequestHandler):
    """As much of S3 as an upload in parts and a rename take."""

    protocol_version = "HTTP/1.1"

    def received(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        while size := int(self.rfile.readline(), 16):
            self.rfile.read(size + 2)
        self.rfile.readline()
        return int(self.headers["x-amz-decoded-content-length"])

    def answer(self):
        name, _, query = self.path.partition("?")
        size, sizes = self.received(), self.server.sizes
        if source := self.headers["x-amz-copy-source"]:
            time.sleep(3)
            sizes[name] = sizes["/" + source.replace("%2F", "/").lstrip("/")]
        elif "partNumber" in query:
            sizes[name] = sizes.get(name, 0) + size
        elif self.command == "DELETE":
            sizes.pop(name, None)
        tag = "CompleteMultipartUploadResult"
        body = f"<{tag}><UploadId>1</UploadId><ETag>1</ETag></{tag}>".encode()
        self.send_response(200)
        self.send_header("ETag", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        """It keeps no log."""


@pytest.mark.slow
def test_the_rename_of_a_large_object_may_take_longer_than_other_requests(monkeypatch):
    monkeypatch.setattr(bucket, "_ANSWER_SECONDS", 1)
    size = 3 * 2**23
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowToCopy) as server:
        server.sizes = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http"
        store = bucket.Bucket(f"s3://KEY:SECRET@team/run?{place}")
        try:
            store.upload("weights", io.BytesIO(bytes(size)), size, has_checksums=False)
        finally:
            server.shutdown()
    assert server.sizes["/team/run/weights"] == size
    assert not any(name.endswith("draft") for name in server.sizes)
