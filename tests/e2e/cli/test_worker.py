"""The slow tests that go with tests/cli/test_worker.py."""

from restoring import Restorable
from support import running

from mqcluster.client.consumer.options import DEFAULT_DRAIN_S
from mqcluster.protocol.groups import MEMBER_LEASE_S
from tests.cli.test_worker import finish
from tests.cli.test_worker import worker as worker


def test_a_process_that_dies_is_replaced_until_its_message_is_a_dead_letter(worker, mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=0)
    client.send_batch("t", [b"1", b"poison", b"2"])
    assert "starting another" in finish(worker("shop:deadly", "--idle", "200ms"))
    assert [letter.message.body for letter in client.admin.dead_letters("g")] == [b"poison"]


def test_worker_and_consume_show_an_outage_and_its_end_and_exit_after_a_restore(worker, tmp_path):
    with Restorable(tmp_path) as group:
        group.client.send("t", "0")
        working = worker("shop:slow", "--servers", group.address)
        with running("consume", "t", "--group", "other", "--servers", group.address) as consuming:
            processes = (working, consuming)
            assert all(process.stdout.readline() for process in processes)
            group.stop()
            for process in processes:
                assert any("broker group 'default' is unavailable: cannot reach" in line for line in process.stderr)
            group.start()
            for process in processes:
                assert any("broker group 'default' is available again" in line for line in process.stderr)
            group.restore()
            for process in processes:
                assert "broker group 'default' was restored or replaced" in finish(process, 1)


def test_after_sigterm_a_long_job_keeps_its_message_and_finishes(worker, mqcluster_broker):
    """It outlasts both the member's lease and the library's own time to drain."""
    client = mqcluster_broker.client
    client.send("t", str(max(DEFAULT_DRAIN_S, MEMBER_LEASE_S) + 2))
    process = worker("shop:slow")
    process.stdout.readline()
    process.terminate()
    other = worker("shop:slow")
    assert "WARNING" not in finish(process)
    assert client.admin.group("g").lag == 0
    other.terminate()
    assert other.stdout.read() == ""
