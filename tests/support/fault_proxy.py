"""A loopback HTTP proxy that injects faults in front of the tests' S3 server."""

import contextlib
import http.client
import http.server
import socket
import struct
import threading
import urllib.parse

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class FaultProxy(http.server.ThreadingHTTPServer):
    """`choose_fault(method, path)` returns "503", "reset", "truncate", "timeout", or None to forward the request."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.upstream = urllib.parse.urlsplit(endpoint).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.choose_fault = lambda method, path: None
        self.requests = []

    def inject_faults(self, fault, method, path_part, count):
        """Fail the next `count` requests with `method` whose path contains `path_part`."""
        self.remaining_faults = [fault] * count

        def choose_fault(request_method, path):
            with contextlib.suppress(IndexError):
                return self.remaining_faults.pop() if request_method == method and path_part in path else None

        self.choose_fault = choose_fault


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        body = self.read_body()
        self.server.requests.append((self.command, self.path))
        fault = self.server.choose_fault(self.command, self.path)
        if fault == "503":
            self.write_response(503, [("Content-Length", len(SLOW_DOWN))], SLOW_DOWN)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault == "timeout":
            self.rfile.read()  # returns when the client disconnects
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                content = response.read()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            headers.setdefault("Content-Length", len(content))
            self.write_response(response.status, headers.items(), content[:-5] if fault == "truncate" else content)
        self.close_connection = fault is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def read_body(self):
        """Return the body with its chunk framing, which is forwarded unchanged."""
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while True:
            size_line = self.rfile.readline()
            size = int(size_line, 16)
            body += size_line + self.rfile.read(size + 2)
            if not size:
                return body

    def write_response(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextlib.contextmanager
def run_fault_proxy(endpoint):
    with FaultProxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
