"""Real servers on loopback, each behind a gate that a test can watch, shut or make refuse."""

import http.client
import os
import socket
import sys
import threading
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from tests.support.project import wait_for

SECRET = "n0t-a-real-secret"
# These libraries call out by default. A port that nothing listens on stands in until a test has a server.
STAY_HERE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "n0t-a-real-key",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1",
    "NO_GCE_CHECK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_ARGUMENTS = {
    "s3": "-m moto.server -H 127.0.0.1 -p",
    "gs": "-m gcp_storage_emulator start -q --in-memory -H 127.0.0.1 --port",
    "mlflow": "-m flask --app mlflow.server:app run -h 127.0.0.1 -p",
}
_ENDPOINT = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}


def keep_libraries_here():
    for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_", "GOOGLE_APPLICATION_"))]:
        del os.environ[name]
    os.environ.update(STAY_HERE)


def serve(project, kind):
    """Returns its port. It ends with the project."""
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        port = probe.getsockname()[1]
    project.environment |= {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{project.root}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(project.root),
    }
    server = project.spawn(sys.executable, *_ARGUMENTS[kind].split(), port, log=f"{kind}.log")

    def is_up():
        assert server.poll() is None, (project.root / f"{kind}.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    wait_for(is_up)
    return port


class Passage(NamedTuple):
    method: str
    path: str
    size: int


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        gate, body = self.server.gate, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if gate.refusal:
            return self.send_error(gate.refusal)
        if refusal := gate.before(unquote(self.path), self.headers):
            self.send_response(refusal)
            if gate.retry_after:
                self.send_header("Retry-After", gate.retry_after)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        with closing(http.client.HTTPConnection("127.0.0.1", gate.target)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            content = (answer := connection.getresponse()).read()
        gate.passed.append(Passage(self.command, unquote(self.path), len(content)))
        if gate.loses_answer(self.path):
            return None
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass


class Gate:
    def __init__(self, target):
        self.target, self.port, self.passed, self.refusal = target, 0, [], None
        self.before, self.loses_answer = lambda path, headers: None, lambda path: False
        self.retry_after = None
        self.open()
        self.url = f"http://127.0.0.1:{self.port}"

    def open(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Forwarder)
        self._server.gate, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def bytes_read(self, name):
        return sum(each.size for each in self.passed if name in each.path.partition("?")[0])


class Bucket:
    """A new one. The test writes to the server directly, and the product reads through the gate."""

    def __init__(self, scheme, port):
        self.scheme, self.name, self.gate = scheme, f"b{uuid.uuid4().hex}", Gate(port)
        self.url, self.environment = f"{scheme}://{self.name}", {_ENDPOINT[scheme]: self.gate.url}
        if scheme == "s3":
            import boto3

            self._client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
            self._client.create_bucket(Bucket=self.name)
        else:
            from google.auth.credentials import AnonymousCredentials
            from google.cloud.storage import Client

            options = {"api_endpoint": f"http://127.0.0.1:{port}"}
            self._client = Client("test", AnonymousCredentials(), client_options=options).create_bucket(self.name)

    def put(self, key, content):
        if self.scheme == "s3":
            self._client.put_object(Bucket=self.name, Key=key, Body=content)
        else:
            self._client.blob(key).upload_from_string(content)

    def delete(self, key):
        if self.scheme == "s3":
            self._client.delete_object(Bucket=self.name, Key=key)
        else:
            self._client.blob(key).delete()

    def close(self):
        self.gate.close()
