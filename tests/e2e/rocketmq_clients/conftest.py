"""RocketMQ's own clients against three brokers. To run the same programs against real RocketMQ:

ROCKETMQ_TARGET=real python -m benchmarks.peers.isolation pytest tests/e2e/rocketmq_clients
"""

from contextlib import ExitStack
from functools import cache

import pytest
from e2e.rocketmq_clients.programs import Jvm
from e2e.rocketmq_clients.targets import REAL, mqcluster_brokers, real_rocketmq
from support import PATIENCE_S

from mqcluster import blocking


@pytest.fixture(scope="module")
def module_secret(tmp_path_factory):
    """The same folder as `private_secret`, which comes too late for a module's brokers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
        patch.delenv("MQCLUSTER_CREDENTIALS", raising=False)
        yield


@pytest.fixture(scope="module")
def target(module_secret, tmp_path_factory):
    with (real_rocketmq if REAL else mqcluster_brokers)(tmp_path_factory.mktemp("brokers")) as target:
        yield target


@pytest.fixture(scope="module")
def jvm_of(target, tmp_path_factory):
    """Gives the module's one JVM for a version of the client."""
    with ExitStack() as stack:
        yield cache(
            lambda version: stack.enter_context(Jvm(version, target, tmp_path_factory.mktemp(f"java-{version}-")))
        )


@pytest.fixture(scope="module")
def runs(request, jvm_of):
    """Starts the scenarios of all the module's selected tests, and maps each `case` to its run."""
    cases = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.module is request.module and "runs" in item.fixturenames
    ]
    return {case: jvm_of(case[0]).start(*case[1:]) for case in cases}


@pytest.fixture
def native(target):
    if REAL:
        pytest.skip("the native client needs mqcluster")
    with blocking.connect(target.group.servers, timeout=PATIENCE_S) as client:
        yield client
