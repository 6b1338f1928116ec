"""The jobs that every broker is given, the rows that show them, and the brokers."""

from typing import NamedTuple

from benchmarks.ours.shop_process import TILLS
from mqcluster.cli.bench.workloads import TASKS

OURS = "mqcluster"
MACHINE = "machine"
UNSYNCED = "Kafka, no fsync"
GATEWAY = "gateway"  # mqcluster, through RocketMQ's Java client
RIVALS = ("Kafka", "RocketMQ", "RabbitMQ", "NATS")  # those that mqcluster is judged against
SYSTEMS = (OURS, *RIVALS, UNSYNCED)
SENDS_PER_S = 200
TOPICS = 1000
SUSTAINED_S = 30
RETENTION_BYTES = 2**30  # of a topic of the kind "plain", which nobody reads. The drivers have this figure too
FAILOVER_LIMIT_S = 20  # a peer that takes longer is counted as taking this long


class Job(NamedTuple):
    """One piece of work that every broker is given."""

    verb: str
    argument: object = "-"
    kind: str = "plain"  # of the topic
    seconds: float = 1  # of a burst, and of warming up

    @property
    def can_be_sustained(self):
        return self.verb not in ("start", "memory", "failover", "release")


# In the order in which they are run. A failover leaves a cold JVM, and many topics slow all that follows.
JOBS = {
    "start": Job("start"),
    "put": Job("put", 100),
    "put-1k": Job("put", 1024),
    "put-64k": Job("put", 65536),
    "records": Job("records"),
    "send": Job("send", SENDS_PER_S, seconds=2),
    "tasks": Job("tasks", 1),
    "connections": Job("tasks", TASKS),
    "consume": Job("consume", kind="read"),
    "together": Job("together", kind="read"),
    "release": Job("release", kind="delayed"),
    "transactions": Job("commit", kind="transactional"),
    "dedup": Job("dedup"),
    "shop": Job("shop", kind="shared", seconds=2),
    "memory": Job("memory", 1024),
    "kill": Job("failover", "SIGKILL", "failover"),
    "freeze": Job("failover", "SIGSTOP", "failover"),
    "topics": Job("spread", TOPICS),
}

NO_FEATURE = "no such feature"
# What a broker is not given, and why.
LEFT_OUT = {
    "Kafka": {"release": NO_FEATURE, "dedup": NO_FEATURE},
    "RocketMQ": {"dedup": NO_FEATURE},
    "RabbitMQ": {"release": NO_FEATURE, "dedup": NO_FEATURE},
    "NATS": {"transactions": NO_FEATURE},
    UNSYNCED: dict.fromkeys(
        ("start", "release", "transactions", "memory", "kill", "freeze", "topics", "consume", "dedup"), ""
    ),
    GATEWAY: dict.fromkeys(("start", "memory", "kill", "freeze", "topics", "dedup", "shop"), ""),
    MACHINE: {name: "" for name, job in JOBS.items() if job.verb not in ("put", "send")},
}


class Row(NamedTuple):
    """One line of the comparison, which shows one figure of a job."""

    name: str
    title: str
    unit: str
    job: str
    key: str = "rate"
    floor: tuple = ()  # the rivals that mqcluster must be ahead of
    has_goal: bool = True

    @property
    def more_is_better(self):
        return self.unit.endswith("/s")


def _rate(name, title, **options):
    return Row(name, title, "msg/s", name, **options)


_LIGHTER = {"floor": ("Kafka", "RocketMQ"), "has_goal": False}
ROWS = [
    _rate("put", "Pipelined, 100 B"),
    _rate("put-1k", "Pipelined, 1 KiB"),
    _rate("put-64k", "Pipelined, 64 KiB"),
    _rate("records", "Pipelined records, keyed and tagged"),
    Row("send", f"One at a time, {SENDS_PER_S} a second, p50", "ms", "send", "p50"),
    Row("send-p99", f"One at a time, {SENDS_PER_S} a second, p99", "ms", "send", "p99"),
    _rate("tasks", f"{TASKS} tasks awaiting sends"),
    _rate("connections", f"{TASKS} connections awaiting sends"),
    _rate("consume", "Consume with acks"),
    _rate("together", "Produce and consume together"),
    _rate("topics", f"Pipelined over {TOPICS:,} topics"),
    _rate("release", "Delayed release", floor=("RocketMQ",)),
    _rate("transactions", f"{TASKS} tasks committing transactions"),
    _rate("dedup", "Pipelined, a random deduplication key on each"),
    _rate("shop", f"A shop: {TILLS} processes awaiting sends, and two groups"),
    Row("shop-p99", "The same, from send to handler, p99", "ms", "shop", "p99"),
    Row("kill", "Leader killed to next ack", "ms", "kill", "ms", RIVALS),
    Row("freeze", "Leader frozen to next ack", "ms", "freeze", "ms", RIVALS),
    Row("memory-idle", "Memory of a broker after start-up", "MB", "start", "MB", **_LIGHTER),
    Row("memory", "Peak memory of a broker, pipelining 1 KiB", "MB", "memory", "MB", **_LIGHTER),
    Row("start", "Start-up to first ack", "s", "start", "s", **_LIGHTER),
]

GUARANTEES = {
    OURS: "Synced to disk on two of the three brokers.",
    "Kafka": "Synced on every in-sync replica: three while all are up, and at least two "
    "(`acks=all`, `min.insync.replicas=2`, `flush.messages=1`).",
    "RocketMQ": "**Synced on the master only**, and in the page cache of one slave "
    "(controller mode, `SYNC_FLUSH`, `inSyncReplicas=2`). A commit of a transaction or of an offset gets no reply.",
    "RabbitMQ": "Synced on two of the three nodes (quorum queue, publisher confirms). A consumer's ack gets no reply.",
    "NATS": "Synced in the Raft log of two of the three servers (`sync_interval: always`).",
    UNSYNCED: "**Synced nowhere**: in the page cache of every in-sync replica. This is Kafka's default. It is shown, "
    "and not judged.",
}
