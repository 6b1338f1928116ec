"""The workloads, by name. Any of them can run together, each on topics of its own."""

from faultsuite.workloads.bank import BankWorkload
from faultsuite.workloads.broadcast import BroadcastWorkload
from faultsuite.workloads.extend import ExtendWorkload
from faultsuite.workloads.groups import GroupWorkload, OrderedWorkload, RetryWorkload
from faultsuite.workloads.outbox import OutboxWorkload
from faultsuite.workloads.queue import QueueWorkload
from faultsuite.workloads.recurring import RecurringWorkload
from faultsuite.workloads.redrive import RedriveWorkload
from faultsuite.workloads.request_reply import RequestReplyWorkload
from faultsuite.workloads.rocketmq import RocketMqWorkload
from faultsuite.workloads.rocketmq_grpc import GrpcWorkload
from faultsuite.workloads.rocketmq_locks import LockWorkload
from faultsuite.workloads.rocketmq_transactions import GatewayTransactionWorkload
from faultsuite.workloads.steady import SteadyWorkload
from faultsuite.workloads.timers import TimerWorkload

WORKLOADS = {
    workload.name: workload
    for workload in (
        QueueWorkload,
        TimerWorkload,
        RecurringWorkload,
        GroupWorkload,
        RetryWorkload,
        OrderedWorkload,
        BroadcastWorkload,
        RequestReplyWorkload,
        BankWorkload,
        OutboxWorkload,
        RocketMqWorkload,
        GatewayTransactionWorkload,
        LockWorkload,
        GrpcWorkload,
        SteadyWorkload,
        RedriveWorkload,
        ExtendWorkload,
    )
}


def workloads_for(groups):
    """Name the workloads that can run on this many broker groups."""
    return tuple(name for name, workload in WORKLOADS.items() if groups > 1 or not workload.needs_several_groups)
