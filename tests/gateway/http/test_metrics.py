"""Metrics and health checks."""

import math
import re
from pathlib import Path

import trio
from prometheus_client.parser import text_string_to_metric_families
from support import embedded_group, find_leader, take, until

import mqcluster
from mqcluster.cluster.state.commands import Barrier, CreateTopic
from mqcluster.cluster.state.commands_groups import UpdateGroup
from mqcluster.cluster.state.topics import HERE
from mqcluster.cluster.stats.summary import MAX_SUMMARY_ROWS
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.tasks import background


async def metrics_with(site, wanted):
    """The statistics may be a moment old."""

    async def matching():
        metrics = await site.metrics()
        return wanted.items() <= metrics.items() and metrics

    return await until(matching)


async def test_the_metrics_tell_what_happened(client, site):
    await client.admin.update_group("billing", max_retries=0)
    await client.send_batch("orders", [b"x" * 100] * 10)
    for _ in range(2):
        await client.send("orders", b"once", dedup_key="k")
    await client.send("mail", b"later", delay=3600)
    await client.send("mail", b"soon", delay=0.01)
    async with client.transaction("orders", b"half", producer_group="checkout") as txn:
        txn.defer()
    async with client.subscribe("orders", group="billing") as messages:
        dead, *done = await take(messages, 4)
        dead.retry()
        for message in done:
            message.ack()
    stored = {"stored_messages_total": 14, "topics": 2, "kept_messages": 12, "topic_messages_total orders": 11}
    consumed = {"acknowledged_messages_total": 3, "failed_messages_total": 1, "group_consumed_total billing orders": 4}
    owed = {"lag_messages": 7, "group_lag_messages billing orders": 7, "group_dead_letters billing orders": 1}
    waiting = {"dead_letters": 1, "timers_waiting": 1, "undecided_transactions": 1, "parked_transactions": 0}
    timed = {"send_latency_seconds_count": 6, "send_latency_seconds_bucket +Inf": 6, "timer_lateness_seconds_count": 1}
    metrics = await metrics_with(site, stored | consumed | owed | waiting | timed | {"leader": 1, "ready": 1})
    assert 1000 < metrics["stored_bytes_total"] < metrics["log_bytes"] < metrics["disk_free_bytes"]
    assert min(metrics["sync_latency_seconds_sum"], metrics["group_oldest_unread_seconds billing orders"]) > 0


async def test_messages_that_a_filter_skips_count_as_acknowledged(client, site):
    for tag in ("other", "paid"):
        await client.send("orders", b"x", tag=tag, queue=0)
    await client.consume("orders", lambda message: None, group="billing", tags="paid", idle=0)
    assert (await site.metrics())["acknowledged_messages_total"] == 2


async def test_old_statistics_do_not_make_timers_look_overdue(broker, client, site):
    await client.send("mail", b"soon", delay=0.5)
    await site.metrics()
    broker._broker.service.statistics._rested_at = math.inf
    async with client.subscribe("mail", group="post") as messages:
        await take(messages, 1)
    metrics = await site.metrics()
    assert (metrics["timers_waiting"], metrics["timer_overdue_seconds"]) == (0, 0)


async def test_a_follower_that_cannot_write_is_not_ready(visit, tmp_path):
    async def says(text):
        return text in (await site.fetch("/readyz")).text

    async with (
        embedded_group(tmp_path / "group", http="127.0.0.1:0") as group,
        mqcluster.connect(group.addresses) as client,
    ):
        await client.send("orders", b"x")
        follower = min(set(group.addresses) - {await find_leader(client)})
        site = visit((await client.admin.dashboard_links())[follower])
        writer = group.brokers[follower]._broker.service.node._writer
        writer._try_to_perform = lambda work: False
        await client.send("orders", b"x")
        await until(lambda: says("cannot write"))
        del writer._try_to_perform
        await metrics_with(site, {"ready": 1})


async def test_a_parked_transaction_is_counted(visit, tmp_path):
    options = {"http": "127.0.0.1:0", "transaction_timeout": 0.01, "transaction_check_max": 1}
    async with mqcluster.embed(tmp_path, listen="127.0.0.1:0", **options) as broker, background() as nursery:
        async with broker.client.transaction("orders", b"half", producer_group="checkout") as txn:
            txn.defer()
        nursery.start_soon(broker.client.answer_checks, "checkout", lambda message: mqcluster.Decision.UNKNOWN)
        site = visit(*(await broker.client.admin.dashboard_links()).values())
        assert (await metrics_with(site, {"parked_transactions": 1}))["undecided_transactions"] == 0


async def test_the_manual_names_every_metric_and_no_other(site):
    families = text_string_to_metric_families((await site.fetch("/metrics")).text)
    names = {family.name.removeprefix("mqcluster_") + "_total" * (family.type == "counter") for family in families}
    page = (Path(__file__).parents[3] / "docs/reference/monitoring.md").read_text().partition("## Metrics")[2]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(re.findall(r"`([a-z_]+)", cells)) == names >= set(re.findall(r"mqcluster_([a-z_]+)", page))


async def test_ten_thousand_topics_and_groups_give_a_bounded_answer_in_short_time_slices(broker, client, site):
    node = broker._broker.service.node
    for number in range(10_000):
        topic = f"topic-{number}"
        node.submit(CreateTopic(topic, 4, Layout(1, ((HERE, 4),))), b"", id)
        node.submit(UpdateGroup(f"group-{number}", None, None, topic, ("tags", "*")), b"", id)
        if number % 500 == 499:
            await node.execute(Barrier())
    await client.send_batch("topic-9876", [b"x"] * 3)
    lengths, queues = [0], broker._broker.service.machine.queues
    span = queues.span

    def counted_span(*place):
        lengths[-1] += 1
        return span(*place)

    async def notice_time_slices():
        while True:
            await trio.lowlevel.checkpoint()
            lengths.extend([0] if lengths[-1] else [])

    queues.span = counted_span
    async with background() as nursery:
        nursery.start_soon(notice_time_slices)
        metrics = await metrics_with(site, {"topics": 10_000, "consumer_groups": 10_000, "lag_messages": 3})
    assert max(lengths) < sum(lengths) / 50
    assert metrics["topic_kept_messages topic-9876"] == metrics["group_lag_messages group-9876 topic-9876"] == 3
    assert len(metrics) < 7 * MAX_SUMMARY_ROWS + 100
    assert len((await site.fetch("/metrics")).text) < 150_000
    for call in ("overview", "topics", "groups"):
        assert len((await site.api(call)).text) < 20_000
    assert [row["topic"] for row in (await site.api("groups?filter=GROUP-7777")).json["rows"]] == ["topic-7777"]


async def test_a_broker_that_waits_for_its_peers_is_alive_but_not_ready(visit, tmp_path):
    listen, peer, http = free_addresses(3)
    async with mqcluster.embed(tmp_path, listen=listen, peers=[peer], http=http):
        site = visit(f"http://{http}")
        assert (await site.fetch("/healthz")).status == 200
        reply = await site.fetch("/readyz")
        assert (reply.status, "waiting for its peers" in reply.text) == (503, True)
        assert (await site.metrics())["ready"] == 0


async def test_readiness_and_the_metrics_follow_a_failover_and_the_loss_of_the_majority(visit, tmp_path):
    async def has_status(site, status):
        return (await site.fetch("/readyz")).status == status

    async with embedded_group(tmp_path / "group", http="127.0.0.1:0") as group:
        async with mqcluster.connect(group.addresses) as client:
            await client.send("orders", b"x")
            sites = {address: visit(link) for address, link in (await client.admin.dashboard_links()).items()}
            for site in sites.values():
                await until(lambda site=site: has_status(site, 200))
                elections = (await metrics_with(site, {"kept_messages": 1}))["elections_total"]
            await group.stop(first := await find_leader(client), abruptly=True)
            await client.send("orders", b"x")
            second = await find_leader(client)
        (other,) = set(sites) - {first, second}
        wanted = {"leader": 1, f"member_up {first}": 0, f"replication_lag_entries {other}": 0}
        assert (await metrics_with(sites[second], wanted))["elections_total"] > elections
        await group.stop(second, abruptly=True)
        await until(lambda: has_status(sites[other], 503))
        assert (await sites[other].fetch("/healthz")).status == 200
