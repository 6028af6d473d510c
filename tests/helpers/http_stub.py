"""One HTTP server on loopback, for the tests that stand in for vLLM or for a chat endpoint."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock


@contextmanager
def serving(respond, threaded=True):
    """Yield a running server, whose address is `server.url`.

    `respond(request)` returns a status, a body as bytes or to send as JSON, and optionally headers. A request has
    `path`, `headers`, and its JSON as `body`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, body, *headers = respond(SimpleNamespace(path=self.path, headers=self.headers, body=sent))
            self.send_response(status)
            for header in dict(*headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    server_class = ThreadingHTTPServer if threaded else HTTPServer
    with mock.patch.dict(os.environ, NO_PROXY="127.0.0.1"), server_class(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
