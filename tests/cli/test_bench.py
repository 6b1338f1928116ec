"""`mqcluster bench`."""

import signal
import time

import pytest
import trio

import mqcluster
from mqcluster.cli.bench.inputs import time_on_timetable
from mqcluster.cli.bench.workloads import Trial, pipelined

QUICK = ("--duration", "20ms")


def names(mq, kind):
    return mq.run(kind, "list", "--json")[0].decode()


def test_the_table_has_a_line_for_each_default_workload(mq):
    lines = mq.run("bench", *QUICK)[0].decode().splitlines()
    assert [line.split()[0] for line in lines] == ["WORKLOAD", "put", "send", "tasks", "consume"]


@pytest.mark.parametrize("workload", ["send", "together"])
def test_an_interrupted_run_deletes_its_topic(mq, workload):
    process = mq.start("bench", workload, "--duration", "5m")
    mq.until(lambda: "bench-" in names(mq, "topic"))
    process.send_signal(signal.SIGINT)
    assert mq.finish(process, status=1)[0] == b""
    assert "bench-" not in names(mq, "topic") + names(mq, "group")


@pytest.mark.parametrize("option", [("--duration", "0s"), ("--duration", "1h"), ("--size", "0"), ("--size", "5MiB")])
def test_a_value_out_of_range_is_refused(mq, option):
    assert f"{option[0]}: it must be from" in mq.fail("bench", *option, status=2)


async def test_a_stall_counts_against_every_send_that_it_held_up():
    async def send(body):
        if not sent:
            time.sleep(0.2)  # noqa: ASYNC251 - the stall
        sent.append(body)

    sent = []
    times_s = await time_on_timetable(send, 100, 0.1, trio.sleep)
    assert len(times_s) == 10
    assert min(times_s) > 0.1


async def test_a_rate_is_refused_if_the_topic_holds_another_count(client):
    await client.send("used", b"earlier")
    with pytest.raises(mqcluster.Error, match="cannot be trusted"):
        await pipelined(Trial(client, "used", 0.001), 100)
