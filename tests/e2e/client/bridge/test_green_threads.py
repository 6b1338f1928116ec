"""The blocking client under gevent and eventlet. Each needs a process of its own, since it patches Python."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE_S


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=PATIENCE_S)


@pytest.mark.parametrize("first", ["import", "patch"])
def test_gevent_works_in_either_order(first, mqcluster_broker):
    done = python(Path(__file__).with_name("under_gevent.py"), first)
    assert (done.stdout, done.stderr) == ("done\n", "")


@pytest.mark.parametrize("order", ["{patch}; {load}", "{load}; {patch}"])
def test_eventlet_is_refused_in_either_order(order, mqcluster_broker):
    start = order.format(patch="import eventlet; eventlet.monkey_patch()", load="from mqcluster import blocking")
    done = python("-c", f"{start}; blocking.connect()")
    assert "Refused: mqcluster cannot run after eventlet.monkey_patch()" in done.stderr
