"""A real S3 server on loopback, and a way to it that a test can slow down or cut.

`python tests/buckets.py COMMAND...` runs a command with one server for all the tests that it starts.
"""

import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import s3fs

HOST, BUCKET = "127.0.0.1", "tests"
KEY, SECRET = "made-up-key", "made-up-secret"
PORT_VARIABLE = "DSCACHE_TEST_S3_PORT"
START_SECONDS = 120
PARTS = ("s3", "master", "volume", "filer")
PORT_NAMES = [f"{part}.{port}" for part in PARTS for port in ("port", "port.grpc")]


def client_env(endpoint):
    """Variables that send every S3 client to `endpoint`, and keep it from the user's own account."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": HOST,
    }


def client(port):
    return s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=f"http://{HOST}:{port}",
        client_kwargs={"region_name": "us-east-1"},
        config_kwargs={"proxies": {}},
        use_listings_cache=False,
        skip_instance_cache=True,
    )


@contextmanager
def server():
    """Yields the port of the server that is there already, or else of a new one that ends with the block."""
    if port := os.environ.get(PORT_VARIABLE):
        yield int(port)
        return
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        ports = dict(zip(PORT_NAMES, _free_ports(len(PORT_NAMES))))
        with subprocess.Popen(_weed_command(Path(folder), ports), cwd=folder, stdout=log, stderr=log) as process:
            try:
                _wait_until_writable(process, ports["s3.port"], Path(log.name))
                yield ports["s3.port"]
            finally:
                process.kill()  # Asked politely, it takes ten seconds. So its sockets are ours to remove.
                for part in PARTS:
                    Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _weed_command(folder, ports):
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "List", "Tagging", "Write"]
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 'identities.json'}"]
    command += [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-volume.max=64", "-master.volumeSizeLimitMB=1024", "-master.peers=none"]
    command += [f"-{part}.localSocket={folder / part}.sock" for part in ("filer", "s3")]
    return command + [f"-{name}={port}" for name, port in ports.items()]


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _wait_until_writable(process, port, log):
    deadline = time.monotonic() + START_SECONDS
    while not _listens(port):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    files = client(port)
    files.mkdir(BUCKET)
    for name in ("first", "second"):  # A new server holds up its second write for about 15 seconds.
        files.pipe(f"{BUCKET}/{name}", b"ready")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Link:
    """A TCP proxy in front of the server. Cutting it is an outage for one test, and for no other.

    `latency` is the seconds added to each request. `requests` counts them.
    """

    def __init__(self, server_port):
        self.latency, self.requests, self.port = 0.0, 0, 0
        self._server_port, self._listener, self._counting = server_port, None, threading.Lock()
        self.start()

    def start(self):
        """Come back on the same port, after `stop` or `hang`."""
        self.stop()
        self._listen()
        self._acceptor = threading.Thread(target=self._accept, args=[self._listener, self._stopped], daemon=True)
        self._acceptor.start()

    def stop(self):
        """Drop every connection and refuse new ones, as a server that has died."""
        if self._listener:
            self._stopped.set()
            if self._acceptor:
                _listens(self.port)  # Wakes it up.
                self._acceptor.join()
            self._listener.close()
            self._listener = None
            for connection in self._connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def hang(self):
        """Take connections and never answer, as a server that is stuck."""
        self.stop()
        self._listen()

    def _listen(self):
        self._listener = socket.create_server((HOST, self.port), backlog=128)
        self.port = self._listener.getsockname()[1]
        self._acceptor, self._connections, self._stopped = None, [], threading.Event()

    def _accept(self, listener, stopped):
        while True:
            near, _ = listener.accept()
            if stopped.is_set():
                return near.close()
            self._connections.append(near)
            threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection((HOST, self._server_port)) as far:
            is_idle = True
            for source, target, data in _traffic(near, far):
                if source is far:
                    is_idle = not data.startswith(b"HTTP/1.1 100")  # "Continue" asks for the request's body.
                elif is_idle:
                    is_idle = False
                    self._begin_request()
                target.sendall(data)

    def _begin_request(self):
        with self._counting:
            self.requests += 1
        time.sleep(self.latency)


def _traffic(near, far):
    """Source, target and data of what either socket sends, until one of them closes."""
    with selectors.DefaultSelector() as selector:
        for source, target in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(source, selectors.EVENT_READ, target)
        while True:
            ready, _ = selector.select()[0]
            if not (data := ready.fileobj.recv(1 << 20)):
                return
            yield ready.fileobj, ready.data, data


class Bucket:
    """An empty place on the server.

    url    "s3://...", for the code under test, which reaches it through `link` once `env` is set
    files  an s3fs file system that goes straight to the server, to look at objects or to damage them
    path   the place, as `files` names it
    """

    def __init__(self, server_port):
        self.files, self.link = client(server_port), Link(server_port)
        self.path = f"{BUCKET}/{uuid.uuid4().hex}"
        self.url, self.endpoint = f"s3://{self.path}", f"http://{HOST}:{self.link.port}"
        self.env = client_env(self.endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.stop()
        if objects := self.files.find(self.path):
            self.files.rm(objects)


if __name__ == "__main__":
    with server() as port:
        sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, PORT_VARIABLE: str(port)}))
