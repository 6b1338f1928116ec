import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from kombu import pools
from support import PATIENCE_S

import mqcluster.celery  # noqa: F401

ROOT = Path(__file__).parents[3]


@pytest.fixture
def mqcluster_broker(mqcluster_broker):
    """Closing an application leaves its connections in kombu's pools, and they would look for this broker for ever."""
    yield mqcluster_broker
    pools.reset()


@pytest.fixture
def celery_worker_process(tmp_path):
    """Run `celery -A MODULE worker` in the test's folder for a block. It must then stop cleanly."""

    @contextmanager
    def run(module, *options):
        path = os.pathsep.join([str(Path(__file__).parent), str(ROOT / "examples")])
        command = [sys.executable, "-m", "celery", "-A", module, "worker", *options]
        log = tmp_path / "worker.log"
        with (
            log.open("a") as output,
            subprocess.Popen(
                command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, stdout=output, stderr=output
            ) as worker,
        ):
            try:
                yield worker
            finally:
                worker.terminate()
                try:
                    worker.wait(PATIENCE_S)
                finally:
                    worker.kill()
                    print(log.read_text())
        assert worker.returncode == 0
        assert "CRITICAL" not in log.read_text()

    return run
