"""Real servers on loopback, for as long as a test needs them."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import httpx
import pytest

from driving import eventually
from rlperf_core.processes import answers, free_port, owned, python_module


def post_to_prefect(url, body, login=None):
    """Prefect answers 503 while its SQLite database is locked, and expects clients to retry."""

    def answer():
        response = httpx.post(url, json=body, auth=login, timeout=60, trust_env=False)
        return response.status_code != 503 and response

    return eventually(answer).raise_for_status()


@contextmanager
def http_server(download=b"", busy=0):
    """Yields its address, and the JSON bodies posted to it. The first `busy` answers are 503."""
    posted, statuses = [], iter([503] * busy)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

        def do_GET(self):
            self.send_response(next(statuses, 200))
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", str(len(download)))
            self.end_headers()
            self.wfile.write(download)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posted
        server.shutdown()


@contextmanager
def postgres():
    """Yields the URI of an empty database, or skips where PostgreSQL is not installed."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not any(found):
        pytest.skip("PostgreSQL is not installed")
    programs, port = Path(next(filter(None, found))).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(folder, options.setdefault("user", "nobody"))
        create = [programs / "initdb", "-D", "db", "-U", "test", "-A", "trust", "-N"]
        subprocess.run(create, check=True, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with owned([programs / "postgres", "-D", "db", *address, "-k", "", "-F"], 5, **options):
            ready = [programs / "pg_isready", "-q", *address, "-U", "test"]
            eventually(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"


@contextmanager
def mlflow_server(machine, database, port):
    machine.env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"], command = "false", python_module("mlflow")
    options = f"server --backend-store-uri {database} --workers 1 --host 127.0.0.1 --port {port}"
    with machine.background(*options.split(), command=command, name="mlflow"):
        eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield


@contextmanager
def proxy(port, refuse_every=0, answers=None):
    """In front of a real server, it answers 429 now and then, or replaces what some paths say."""
    calls = count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if refuse_every and next(calls) % refuse_every == 0:
                answer = httpx.Response(429)
            elif self.path in (answers or {}):
                answer = httpx.Response(200, json=answers[self.path])
            else:
                passed = ("Content-Type", "Authorization")
                headers = {name: self.headers[name] for name in passed if name in self.headers}
                url = f"http://127.0.0.1:{port}{self.path}"
                answer = client.request(self.command, url, content=body, headers=headers)
            self.send_response(answer.status_code)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with (
        httpx.Client(trust_env=False, timeout=60) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
