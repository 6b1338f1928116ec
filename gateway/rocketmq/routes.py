"""The name server's part: routes, and the cluster's brokers.

Clients ask for a route every 30 s, and meanwhile send only to a broker name's id 0. A producer that fails tries
another name. So each group's queues are also offered to producers under a second name, whose id 0 is a follower.
"""

from typing import Any, NamedTuple

from mqcluster.client.routing.routes import survey
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.directory import GatewayAddress
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.native_client import NativeClient, deadline
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.layouts import no_such_topic
from mqcluster.protocol.limits import DEFAULT_QUEUES
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX

READ_AND_WRITE = 6  # a topic's `perm`
_WRITE = 2

# No broker group's name has a tilde.
_STANDBY_SUFFIX = "~standby"
# A producer uses this topic's route for one that does not exist yet.
_TEMPLATE_TOPIC = "TBW102"


class _QueueCounts(NamedTuple):
    """How many of a topic's queues are written and read in one broker group."""

    write: int
    read: int


async def route(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    topic = request.text("topic")
    groups = await _all_gateways(native)
    counts = await _counts(native, topic, groups)
    if not counts:
        raise no_such_topic(topic)
    brokers = []
    queues = []
    written = []
    for name in sorted(counts.keys() & groups.keys()):
        gateways = groups[name]
        write, read = counts[name]
        brokers.append(_broker_data(name, gateways))
        queues.append({"brokerName": name, "perm": READ_AND_WRITE, "readQueueNums": read, "writeQueueNums": write})
        written.append(f"{name}:{write}")
        if len(gateways) > 1:
            brokers.append(_broker_data(name + _STANDBY_SUFFIX, [gateways[1]._replace(id=0)]))
            queues.append(
                {"brokerName": name + _STANDBY_SUFFIX, "perm": _WRITE, "readQueueNums": 0, "writeQueueNums": write}
            )
            written.append(f"{name}{_STANDBY_SUFFIX}:{write}")
    if not brokers:
        raise Unavailable(f"no running broker with queues of {topic!r} takes RocketMQ's protocol. Give it --rocketmq.")
    # Java's producers take their queues from orderTopicConf, in its order. Go's take those that may be written.
    has_standby = any(broker["brokerName"].endswith(_STANDBY_SUFFIX) for broker in brokers)
    for_producers = {"orderTopicConf": ";".join(written)} if has_standby else {}
    channel.respond_json(
        request, {"brokerDatas": brokers, "queueDatas": queues, "filterServerTable": {}} | for_producers
    )


async def cluster(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    brokers = {name: _broker_data(name, gateways) for name, gateways in (await _all_gateways(native)).items()}
    clusters: dict[str, list[str]] = {}
    for name, broker in brokers.items():
        clusters.setdefault(broker["cluster"], []).append(name)
    channel.respond_json(request, {"brokerAddrTable": brokers, "clusterAddrTable": clusters})


async def list_topics(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    channel.respond_json(request, {"topicList": sorted({route.topic for route in await native.admin.routes()})})


async def _all_gateways(native: NativeClient) -> dict[str, list[GatewayAddress]]:
    groups = await native.cluster.find_groups(deadline())
    return {group.name: found for group in groups if (found := await native.directory.gateways(group))}


async def _counts(native: NativeClient, topic: str, groups: dict[str, list[GatewayAddress]]) -> dict[str, _QueueCounts]:
    if topic == _TEMPLATE_TOPIC:
        default = _QueueCounts(DEFAULT_QUEUES, DEFAULT_QUEUES)
        return {name: default for name, gateways in groups.items() if gateways[0].info.creates_topics}
    # Clients ask for these before there is anything in them. Replies are not stored at all.
    reply_topics = {f"{gateways[0].info.cluster}_REPLY_TOPIC" for gateways in groups.values()}
    if topic.startswith(RETRY_PREFIX) or topic in reply_topics:
        return dict.fromkeys(groups, _QueueCounts(write=1, read=1))
    found = await survey(native.cluster, topic, deadline(), certain=False)
    if found.layout is None:
        return {}
    written = dict(found.layout.shares)
    read = written | {name: answer.queues for name, answer in found.answers.items() if answer.topic_id}
    return {name: _QueueCounts(written.get(name, 0), count) for name, count in read.items() if count}


def _broker_data(name: str, gateways: list[GatewayAddress]) -> dict[str, Any]:
    addresses = {gateway.id: gateway.info.address for gateway in gateways}
    return {"brokerName": name, "cluster": gateways[0].info.cluster, "brokerAddrs": addresses}
