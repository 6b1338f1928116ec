"""The workloads, by name. Any of them can run together, each on topics of its own."""

from faultsuite.workloads.bank import BankWorkload
from faultsuite.workloads.groups import GroupWorkload, OrderedWorkload, RetryWorkload
from faultsuite.workloads.outbox import OutboxWorkload
from faultsuite.workloads.queue import QueueWorkload
from faultsuite.workloads.rocketmq import RocketMqWorkload
from faultsuite.workloads.timers import TimerWorkload

WORKLOADS = {
    workload.name: workload
    for workload in (
        QueueWorkload,
        TimerWorkload,
        GroupWorkload,
        RetryWorkload,
        OrderedWorkload,
        BankWorkload,
        OutboxWorkload,
        RocketMqWorkload,
    )
}
