"""Breakages of what RocketMQ's clients rely on."""

from faultsuite.breakages.breakage import Breakage
from mqcluster.client.producer.transactions import Decision
from mqcluster.cluster.handlers.rocketmq_members import RocketMQMemberHandlers
from mqcluster.gateway.rocketmq.transactions import TransactionChecks


def checks_always_commit():
    """The gateway answers the leader's back-checks itself, without asking a producer."""

    async def commit(self, native, group, channels, message):
        return Decision.COMMIT

    TransactionChecks._check = commit


def locks_lapse_at_once():
    RocketMQMemberHandlers._has_lapsed = lambda *lock: True


GATEWAY_TRANSACTION_BREAKAGES = (Breakage(checks_always_commit, "kill-leader", "visible"),)
LOCK_BREAKAGES = (Breakage(locks_lapse_at_once, "kill-leader", "two holders"),)
