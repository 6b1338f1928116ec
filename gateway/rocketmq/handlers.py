"""Which function answers each request."""

from functools import partial

from mqcluster.gateway.rocketmq import admin, lookups, members, offsets, replies, retries, routes, sends
from mqcluster.gateway.rocketmq.caller import Handler
from mqcluster.gateway.rocketmq.codes import SENDS, Ask
from mqcluster.gateway.rocketmq.pulls import Pulls
from mqcluster.gateway.rocketmq.transactions import Checks

# These run in their connection's own task, and so in order. Each of the others gets a task.
IN_ORDER = SENDS | {Ask.PULL, Ask.LITE_PULL, Ask.SET_OFFSET, Ask.REPLY, Ask.REPLY_SHORT}

NAME_SERVER: dict[int, Handler] = {
    Ask.ROUTE: routes.route,
    Ask.CLUSTER: routes.cluster,
    Ask.LIST_TOPICS: routes.list_topics,
}


def broker_handlers(pulls: Pulls) -> dict[int, Handler]:
    checks = Checks()
    return {
        **NAME_SERVER,
        # Producers
        **dict.fromkeys(SENDS, partial(sends.send, checks)),
        **dict.fromkeys((Ask.REPLY, Ask.REPLY_SHORT), replies.reply),
        Ask.END_TRANSACTION: checks.end,
        Ask.HEARTBEAT: partial(members.heartbeat, checks),
        Ask.UNREGISTER: partial(members.unregister, checks),
        # Consumers
        **dict.fromkeys((Ask.PULL, Ask.LITE_PULL), pulls.pull),
        **dict.fromkeys((Ask.LIST_MEMBERS, Ask.LIST_CONNECTIONS), members.list_members),
        **dict.fromkeys((Ask.LOCK, Ask.UNLOCK), members.lock),
        **dict.fromkeys((Ask.START_OFFSET, Ask.END_OFFSET, Ask.OFFSET_AT, Ask.OLDEST_TIME), offsets.queue_offset),
        Ask.CHECK_FILTER: members.check_filter,
        Ask.GET_OFFSET: offsets.get_offset,
        Ask.SET_OFFSET: offsets.set_offset,
        Ask.SEND_BACK: retries.send_back,
        # Operators
        Ask.FIND_BY_ID: lookups.find_by_id,
        Ask.FIND_BY_KEY: lookups.find_by_key,
        Ask.UPDATE_TOPIC: admin.update_topic,
        Ask.TOPIC_SETTINGS: admin.topic_settings,
        Ask.TOPIC_STATUS: admin.topic_status,
        Ask.GROUP_PROGRESS: admin.group_progress,
        Ask.LIST_READERS: admin.list_readers,
        Ask.BROKER_STATUS: admin.broker_status,
    }
