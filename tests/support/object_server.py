"""A small web and S3 server on the loopback, which can be made to misbehave."""

import io
import itertools
import shutil
import socket
import ssl
import subprocess
import threading
import zlib
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import pytest

import npystream as ns

SECRET = "hunter2secret"
QUICK = {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=1)}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        query = parse_qs(url.query)
        server.requests.append((key, url.query, self.headers["Authorization"]))
        server.targets.append(self.path)
        server.headers.append(self.headers)
        fault = server.fault(key)
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, tuple):  # a status, a body, and perhaps headers
            self.reply(fault[0], fault[1].encode(), *fault[2:])
        elif isinstance(fault, int):
            self.reply(fault, self.path.encode())
        elif "list-type" in query:
            self.reply(200, self.page(query), fault)
        elif (data := server.objects.get(key)) is None:
            self.reply(404, b"")
        elif self.headers["Range"] and server.ranges:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = data[start : last + 1]
            span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            headers = {"ETag": f'"{zlib.crc32(data)}"', "Content-Range": span}
            self.reply(206 if part else 416, part, fault, headers)
        else:
            self.reply(200, data, fault, {"ETag": f'"{zlib.crc32(data)}"'})

    def page(self, query):
        server, prefix = self.server, query.get("prefix", [""])[0]
        starts = [query.get(name, [""])[0] for name in server.paging]
        after = max(starts, default="")
        keys = sorted(k for k in server.objects if k.startswith(prefix) and k > after)
        if "delimiter" in query:
            rests = (key.removeprefix(prefix).partition("/") for key in keys)
            folders = sorted({escape(prefix + name + slash) for name, slash, _ in rests if slash})
            body = "".join(
                f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders
            )
            return f"<ListBucketResult>{body}</ListBucketResult>".encode()
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(server.objects[key])}</Size>"
            f"<ETag>{zlib.crc32(server.objects[key])}</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[: server.page_size]
        )
        if keys[server.page_size :] and "continuation-token" in server.paging:
            token = escape(keys[server.page_size - 1 - server.overlap])
            body += f"<NextContinuationToken>{token}</NextContinuationToken>"
        return f"<ListBucketResult>{body}</ListBucketResult>".encode()

    def reply(self, status, body, fault=None, headers=()):
        """A fault that is a dict changes headers, and ``None`` in it removes one."""
        usual = {"Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT", "Content-Length": len(body)}
        headers = {**usual, **dict(headers), **(fault if isinstance(fault, dict) else {})}
        if headers["Content-Length"] is None:
            headers["Transfer-Encoding"] = "chunked"
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection = fault == "cut"


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.objects, self.requests, self.ranges = {}, [], True
        self.targets, self.headers = [], []
        self.page_size, self.overlap = 7, 0
        self.paging = {"continuation-token", "start-after"}
        self.fault = lambda key: None
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.options = {
            "endpoint": self.url,
            "region": "none",
            "access_key_id": "dummy",
            "secret_access_key": SECRET,
        }

    def put(self, key, array=None, save=np.save, **members):
        file = io.BytesIO()
        save(file, **members) if members else save(file, array)
        self.objects[key] = file.getvalue()
        return array

    def fill(self, count, shape=(4, 5)):
        return np.stack([self.put(f"d/{i:03}.npy", noise(shape, i)) for i in range(count)])

    def fail(self, fault, times):
        """Answer the next requests with a fault."""
        faults = itertools.repeat(fault, times)
        self.fault = lambda key: next(faults, None)

    def s3(self, path, **options):
        return ns.Remote(
            f"s3://bucket/{path}", **{"retry_config": QUICK, **self.options, **options}
        )

    def web(self, path, **options):
        return ns.Remote(f"{self.url}/{path}", **{"retry_config": QUICK, **options})


def serve(tls=None):
    with Server(tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def unreachable():
    """Yield the address of a port that is held, so that no server has it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def certificate(folder):
    """Return a server's TLS context for the loopback, and the PEM that signed it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    return tls, (folder / "cert").read_text()


def read(source, device="cpu", **options):
    with ns.Reader(source, batch_size=16, device=device, **options) as reader:
        return np.concatenate([batch.numpy() for batch in reader])


def noise(shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)
