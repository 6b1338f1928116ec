import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import trio
from support import PATIENCE_S, until

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextmanager
def web_server(command):
    """Run a server on a listening socket, whose descriptor fills `{}`, and give a way to call it."""

    def call(method, path):
        with closing(http.client.HTTPConnection(*address, timeout=PATIENCE_S)) as connection:
            connection.request(method, path)
            return json.load(connection.getresponse())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, arguments = listener.getsockname(), command.format(listener.fileno()).split()
        options = {"cwd": EXAMPLES, "pass_fds": [listener.fileno()], "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", *arguments], **options) as server:
            try:
                yield call
            finally:
                server.terminate()
                log = server.communicate(timeout=PATIENCE_S)[1]
    assert "Traceback" not in log and "ERROR" not in log, log


def test_fastapi_app(mqcluster_broker):
    with web_server("uvicorn --fd {} fastapi_app:app") as call:
        assert call("POST", "/orders/o-1") == call("POST", "/orders/o-1")
        give_up_at = time.monotonic() + PATIENCE_S
        while not call("GET", "/orders/o-1")["confirmed"]:
            assert time.monotonic() < give_up_at
    group = mqcluster_broker.client.admin.group("confirmations")
    assert group.lag == 0 and not group.feeds[0].members


@pytest.mark.parametrize("options", ["--preload", "--worker-class gevent", "--worker-class gevent --preload"])
def test_flask_app(options, mqcluster_broker, tmp_path):
    config = tmp_path / "gunicorn.py"
    config.write_text(f"def post_worker_init(worker): open(f'{tmp_path}/{{worker.pid}}.ready', 'w').close()")
    with web_server(f"gunicorn --config {config} --bind fd://{{}} {options} --workers 2 flask_app:app") as call:
        # A worker of gunicorn's misses a SIGTERM that comes while it starts.
        trio.run(until, lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        for number in range(20):
            call("POST", f"/orders/o-{number}")
            call("GET", f"/products/p-{number}")
    assert [(t.name, t.messages) for t in mqcluster_broker.client.admin.topics()] == [("orders", 20), ("views", 20)]
