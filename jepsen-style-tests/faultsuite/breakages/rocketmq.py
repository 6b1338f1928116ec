"""Breakages of what RocketMQ's clients rely on."""

import secrets

from faultsuite.breakages.breakage import Breakage
from mqcluster.client.client import Client
from mqcluster.client.producer.transactions import Decision
from mqcluster.cluster.leader.lock_renewals import LockRenewals
from mqcluster.gateway.rocketmq import retries, sends
from mqcluster.gateway.rocketmq.transactions import TransactionChecks


def checks_always_commit():
    """The gateway answers the leader's back-checks itself, without asking a producer."""

    async def commit(self, native, group, channel, message):
        return Decision.COMMIT

    TransactionChecks._ask = commit


def repeats_are_stored_again():
    """The gRPC gateway forgets that a send's id makes it a repeat."""
    send = Client.send
    Client.send = lambda self, dedup_key, **arguments: send(self, **arguments)


def resends_are_stored_again():
    """The gateway of the older protocol gives its sends no deduplication keys."""
    sends._may_be_repeat = lambda request, attributes: False


def send_backs_are_stored_again():
    retries.send_back_token = lambda position, body: secrets.token_hex()


def locks_lapse_at_once():
    LockRenewals.has_lapsed = lambda *lock, holder_is_member: True


GATEWAY_BREAKAGES = (
    Breakage(resends_are_stored_again, "kill-leader", "duplicated"),
    Breakage(send_backs_are_stored_again, "kill-leader", "sent back"),
)
GATEWAY_TRANSACTION_BREAKAGES = (Breakage(checks_always_commit, "kill-leader", "visible"),)
GRPC_BREAKAGES = (Breakage(repeats_are_stored_again, "kill-leader", "duplicated"),)
LOCK_BREAKAGES = (Breakage(locks_lapse_at_once, "kill-leader", "two holders"),)
