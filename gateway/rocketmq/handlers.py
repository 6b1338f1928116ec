"""Which function answers each request."""

from functools import partial

from mqcluster.gateway.rocketmq import admin, heartbeats, offsets, queries, replies, retries, routes, sends
from mqcluster.gateway.rocketmq.channel import Handler
from mqcluster.gateway.rocketmq.codes import SENDS, RequestCode
from mqcluster.gateway.rocketmq.pulls import Pulls
from mqcluster.gateway.rocketmq.transactions import TransactionChecks

# These run in their connection's own task, and so in order. Each of the others gets a task.
IN_ORDER = SENDS | {
    RequestCode.PULL_MESSAGE,
    RequestCode.LITE_PULL_MESSAGE,
    RequestCode.UPDATE_CONSUMER_OFFSET,
    RequestCode.SEND_REPLY_MESSAGE,
    RequestCode.SEND_REPLY_MESSAGE_V2,
}

NAME_SERVER: dict[int, Handler] = {
    RequestCode.GET_ROUTEINFO_BY_TOPIC: routes.route,
    RequestCode.GET_BROKER_CLUSTER_INFO: routes.cluster,
    RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: routes.list_topics,
}


def broker_handlers(pulls: Pulls) -> dict[int, Handler]:
    checks = TransactionChecks()
    return {
        **NAME_SERVER,
        # Producers
        **dict.fromkeys(SENDS, partial(sends.send, checks)),
        RequestCode.SEND_REPLY_MESSAGE: replies.reply,
        RequestCode.SEND_REPLY_MESSAGE_V2: replies.reply,
        RequestCode.END_TRANSACTION: checks.end,
        RequestCode.HEART_BEAT: partial(heartbeats.heartbeat, checks),
        RequestCode.UNREGISTER_CLIENT: partial(heartbeats.unregister, checks),
        # Consumers
        RequestCode.PULL_MESSAGE: pulls.pull,
        RequestCode.LITE_PULL_MESSAGE: pulls.pull,
        RequestCode.GET_CONSUMER_LIST_BY_GROUP: heartbeats.list_members,
        RequestCode.GET_CONSUMER_CONNECTION_LIST: heartbeats.list_members,
        RequestCode.LOCK_BATCH_MQ: heartbeats.lock,
        RequestCode.UNLOCK_BATCH_MQ: heartbeats.lock,
        RequestCode.GET_MIN_OFFSET: offsets.queue_offset,
        RequestCode.GET_MAX_OFFSET: offsets.queue_offset,
        RequestCode.SEARCH_OFFSET_BY_TIMESTAMP: offsets.queue_offset,
        RequestCode.GET_EARLIEST_MSG_STORETIME: offsets.queue_offset,
        RequestCode.CHECK_CLIENT_CONFIG: heartbeats.check_filter,
        RequestCode.QUERY_CONSUMER_OFFSET: offsets.query_consumer_offset,
        RequestCode.UPDATE_CONSUMER_OFFSET: offsets.update_consumer_offset,
        RequestCode.CONSUMER_SEND_MSG_BACK: retries.send_back,
        # Operators
        RequestCode.VIEW_MESSAGE_BY_ID: queries.view_message_by_id,
        RequestCode.QUERY_MESSAGE: queries.query_message,
        RequestCode.UPDATE_AND_CREATE_TOPIC: admin.update_topic,
        RequestCode.GET_TOPIC_CONFIG: admin.topic_config,
        RequestCode.GET_TOPIC_STATS_INFO: admin.topic_stats,
        RequestCode.GET_CONSUME_STATS: admin.consume_stats,
        RequestCode.QUERY_TOPIC_CONSUME_BY_WHO: admin.topic_consumers,
        RequestCode.GET_BROKER_RUNTIME_INFO: admin.runtime_info,
    }
