"""Short stories that, among them, make the brokers propose every other command. A seed runs a few, under its faults.

To cover a new command, add its request to one of these, or write another function marked `@errand`. A command that a
duty proposes needs only the state that calls for it. `client.ask` repeats a request until it is answered, and raises a
refusal, which fails the seed. An errand ends by deleting any consumer group that would hold the log.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import chain

import trio
from msgspec.structs import replace
from simulation.checker import require
from simulation.connections import Client
from simulation.scene import layout_of, make_batch

from mqcluster.cluster.auth.quota import Quota
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.state.commands import GiveUp, TrimQueues
from mqcluster.protocol import feature_levels
from mqcluster.protocol.batch import Columns, pack_payload
from mqcluster.protocol.errors import Conflict, Deposed, LimitExceeded, NotFound, NotLeader
from mqcluster.protocol.groups import CRASHED, EVERYTHING, STAYING, TAGS, FilterSpec, JoinInfo
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.requests import brokers, groups, members, replication, rocketmq, shared_settings, topics
from mqcluster.protocol.requests.produce import BatchSplit, DelayBy, DelayLevel, OpenProducer, Send
from mqcluster.protocol.rocketmq_groups import retry_topic

ERRANDS = []


def errand(function):
    ERRANDS.append(function)
    return function


async def _delete_topic(client, name):
    topic_id = (await client.ask(topics.LocateTopic(name))).topic_id
    with suppress(NotFound):  # if the request is a repeat
        await client.ask(topics.DeleteTopic(name, topic_id))
    require(not (await client.ask(topics.LocateTopic(name))).topic_id, "a deleted topic is gone")


@errand
async def resize_and_delete_a_topic(scene):
    client = await scene.client_with_topic("scratch", 2)
    await client.ask(groups.UpdateGroup("scratchers", None, None, "scratch", FilterSpec(*EVERYTHING), scene.token()))
    await client.ask(topics.PlaceTopic("scratch", layout_of(4, version=2), None, scene.token()))
    await client.ask(topics.PlaceTopic("scratch", layout_of(1, version=3), None, scene.token()))
    await client.ask(topics.ShrinkTopic("scratch", 1, False, scene.token()))
    require((await client.ask(topics.LocateTopic("scratch"))).queues == 1, "a topic shrinks")
    await scene.send(client, *make_batch("scratch", 0, [b"orphan"], rule=DelayBy(scene.rng.randrange(300))))
    await _delete_topic(client, "scratch")


@errand
async def use_up_a_quota_of_topics(scene):
    client = Client(scene.world, user=User("tenant", admin=("*",), quota=Quota(topics=1)))
    await client.ask(topics.PlaceTopic("owned", layout_of(1), None, scene.token()))
    with suppress(LimitExceeded):
        await client.ask(topics.PlaceTopic("extra", layout_of(1), None, scene.token()))
        require(False, "a quota holds through failovers")
    await _delete_topic(client, "owned")
    await client.ask(topics.PlaceTopic("extra", layout_of(1), None, scene.token()))


@errand
async def delete_a_group_in_steps(scene):
    for topic in ("left", "right"):
        client = await scene.client_with_topic(topic, 1)
        await client.ask(groups.UpdateGroup("wide", None, None, topic, FilterSpec(*EVERYTHING), scene.token()))
    await client.ask(groups.DeleteGroup("wide", scene.token()))
    require("wide" not in (await client.ask(groups.ListGroups(""))).rows, "a deleted group is gone")


@errand
async def filter_out_a_backlog(scene):
    """Retention skips what the group's filter rejects."""
    client = await scene.client_with_topic("news", 1)
    await client.ask(groups.UpdateGroup("picky", None, None, "news", FilterSpec(TAGS, "sport"), scene.token()))
    await client.ask(groups.ResetGroup("picky", "news", 0, scene.token()))
    await scene.send(client, *make_batch("news", 0, [b"rain"], Columns(tags=["weather"])))
    await scene.calm.wait()
    await client.ask(groups.DeleteGroup("picky", scene.token()))


@errand
async def remove_a_broadcast_member(scene):
    client = await scene.client_with_topic("prices", 1)
    joining = JoinInfo("caches", "prices", "cache-1", "member", *EVERYTHING, 0, STAYING)
    await client.ask(members.Heartbeat(joining))
    while True:
        await client.ask(members.Heartbeat(joining._replace(state=CRASHED)))
        with suppress(Conflict):  # a new leader may have heard a heartbeat that was repeated
            await client.ask(groups.RemoveMember("caches", "cache-1", scene.token()))
            break
        await scene.pause(1)
    require(not (await client.ask(groups.ShowGroup("caches"))).info.feeds, "a removed member is gone")


@errand
async def deduplicate(scene):
    """The key expires soon after."""
    client = await scene.client_with_topic("payments", 1)
    batch = make_batch("payments", 0, [b"pay"], dedup_key="invoice")
    started_at = scene.world.now
    first = await scene.send(client, *batch)
    second = await scene.send(client, *batch)
    if scene.world.now - started_at < scene.world.settings.dedup_window_s:
        require(second.duplicate and second.first_id == first.first_id, "a key is stored once")


@errand
async def deduplicate_a_column(scene):
    """Two producers race, with batches that share some of their keys. The keys expire soon after."""
    client = await scene.client_with_topic("invoices", 1)
    prefix = scene.token()
    ids = defaultdict(set)

    async def send(numbers):
        keys = tuple(f"{prefix} {number}" for number in numbers)
        header, payload = make_batch("invoices", 0, [key.encode() for key in keys])
        producer_id = (await client.ask(OpenProducer())).producer_id
        request = Send(producer_id, 1, 1, False, (replace(header, dedup_keys=keys),))
        (row,) = (await client.ask(request, payload)).rows
        parts = row.parts if isinstance(row, BatchSplit) else [row]
        found = [part.first_id + index for part in parts for index in range(part.messages)]
        for key, message_id in zip(keys, found, strict=True):
            ids[key].add(message_id)

    started_at = scene.world.now
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send, [*range(70), 3])
        nursery.start_soon(send, range(60, 90))
    if scene.world.now - started_at < scene.world.settings.dedup_window_s:
        require(len(set.union(*ids.values())) == sum(map(len, ids.values())) == 90, "a key is stored once", ids)


@errand
async def change_the_delay_levels(scene):
    client = await scene.client_with_topic("reminders", 1)
    await client.ask(brokers.SetDelayLevels((300, 500), scene.token()))
    await scene.send(client, *make_batch("reminders", 0, [b"soon"], rule=DelayLevel(2)))
    with suppress(NotFound):  # that broker may have left
        await client.ask(shared_settings.ReportDelayLevels(scene.world.group_id, "b0", (100, 200), False))


@errand
async def consume_as_rocketmq(scene):
    client = await scene.client_with_topic("legacy", 1)
    receipt = await scene.send(client, *make_batch("legacy", 0, [b"old"]))
    filters = tuple(rocketmq.TopicFilter(topic, *EVERYTHING) for topic in ("legacy", retry_topic("java")))
    await client.ask(rocketmq.RocketMQHeartbeat("java", 1, "member", filters, False, None))
    await client.ask(rocketmq.LockQueues("java", "legacy", "member", (0,), True))
    await client.ask(rocketmq.ReadQueue("java", "legacy", 0, 0, None, 10, 0))
    await client.ask(rocketmq.SetOffsets("java", "legacy", (rocketmq.CommittedOffset(0, 1),), True))
    failed = rocketmq.FailedMessage(receipt.first_id, 0, 0, 1)
    _, payload = pack_payload([b"old"], Columns())
    await client.ask(rocketmq.SendBack("java", "legacy", failed, 0, 0, 0, scene.token()), payload)
    await scene.pause(1)
    request = scene.rng.choice((groups.RedriveDeadLetters, groups.PurgeDeadLetters))("java", None, scene.token())
    require((await client.ask(request)).letters == 1, "a dead letter is stored once")
    client.disconnect()
    await scene.pause(0.1)
    with suppress(Conflict):
        await client.ask(groups.DeleteGroup("java", scene.token()))


@errand
async def give_up_a_timer(scene):
    """Only `mqcluster recover` proposes this, for a row whose bytes are lost."""
    client = await scene.client_with_topic("lost", 1)
    receipt = await scene.send(client, *make_batch("lost", 0, [b"never"], rule=DelayBy(3_600_000)))
    world = scene.world
    while True:
        await scene.pause(1)  # retention may move it meanwhile
        for broker in [each for each in world.leaders() if each.log.applied.index >= world.applied_index]:
            owed = chain.from_iterable(broker.machine.relocation.pages(0, broker.log.applied.end))
            timer = next((each for each in owed if getattr(each.row, "first_id", 0) == receipt.first_id), None)
            if timer is None:
                return
            with suppress(Deposed, NotLeader):
                await broker.service.leader.proposals.execute(GiveUp(timer.table, timer.key))
            break


@errand
async def trim_as_the_first_release_did(scene):
    """Only 0.1.0 proposed this. It stops at what a group is owed, but knows of no topic's own retention."""
    client = await scene.client_with_topic("dated", 1)
    await scene.send(client, *make_batch("dated", 0, [b"old"]))
    for broker in scene.world.leaders():
        oldest = next(broker.machine.queues.heads(broker.log.applied.end), None)
        if oldest is not None and broker.machine.topics.find("forever") is None:
            with suppress(Deposed, NotLeader):
                await broker.service.leader.proposals.execute(TrimQueues(oldest.record_address + 1))


@errand
async def back_up_and_upgrade(scene):
    await Client(scene.world).ask(replication.Backup())
    scene.world.replace(f"{feature_levels.__name__}.FEATURE_LEVEL", feature_levels.FEATURE_LEVEL + 1)


@errand
async def learn_from_another_broker_group(scene):
    """That group is a stand-in, with one consumer group's settings."""
    world = scene.world
    group = shared_settings.SharedGroup("remote", 3, world.now_ms, (10,), world.now_ms, 0)
    page = shared_settings.SettingsPage(None, (group,), ())

    async def ask_group(sync, listing, scope, known_version=""):
        await trio.sleep(0.01)
        return [shared_settings.SharedSettingsReply("1", page, None, world.now_ms)]

    world.replace(f"{SettingsSync.__module__}.SettingsSync._ask_group", ask_group)
    world.other_groups = (Listing("other", "other", ()),)
