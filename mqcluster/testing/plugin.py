"""The pytest plugin: fixtures that give a test its own brokers."""

import tempfile
from collections.abc import Iterator

import pytest

from mqcluster import testing


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mqcluster(**options): settings for the test's brokers, as `embed` takes them")


def _run_brokers(
    count: int, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator["testing.Brokers"]:
    marker = request.node.get_closest_marker("mqcluster")
    monkeypatch.delenv("MQCLUSTER_CREDENTIALS", raising=False)
    # Not under `tmp_path`, where pytest would keep 64 MiB for each broker of each test.
    with (
        tempfile.TemporaryDirectory(prefix="mqcluster-") as folder,
        testing.Brokers(folder, count, **(marker.kwargs if marker else {})) as brokers,
    ):
        monkeypatch.setenv("MQCLUSTER_SERVERS", brokers.servers)
        yield brokers


@pytest.fixture
def mqcluster_broker(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator["testing.Brokers"]:
    """One real broker, which is empty. `connect()` finds it, and `advance` moves its clock."""
    yield from _run_brokers(1, request, monkeypatch)


@pytest.fixture
def mqcluster_group(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator["testing.Brokers"]:
    """A group of three real brokers, which also has a `kill_leader` that it survives."""
    yield from _run_brokers(3, request, monkeypatch)
