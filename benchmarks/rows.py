"""Every row: what it compares, and its floor and goal."""

from functools import partial

from benchmarks.figures import Row, Target, figure

nats = partial(figure, label="NATS")
# How much a figure may grow and still count as flat, or unchanged.
FLAT = Target(times=1.5)

PUT = figure("ours.sending:pipelined", 100, key="rate")
PUT_1K = figure("ours.sending:pipelined", 1024, key="rate")
SEND_P50 = figure("ours.sending:one_at_a_time", key="p50")
SEND_P99 = SEND_P50._replace(key="p99")
SEND_64 = figure("ours.sending:concurrent", 64, key="rate")
CONSUME = figure("ours.reading:consume")
NATS_PUT = nats("peers.nats_publish:pipelined", 100)
NATS_KEYED = nats("peers.nats_publish:keyed")

# fmt: off
CORE = [
    Row("put", "Pipelined `put`, 100 B", "msg/s", PUT, NATS_PUT, Target(10), Target(25)),
    Row("put-api", "The same, against nats-py's own pipelining", "msg/s",
        PUT, NATS_PUT._replace(key="publish_async", label="NATS, publish_async")),
    Row("put-packed", "The same, with NATS's batches packed by hand", "msg/s",
        PUT, nats("peers.nats_publish:packed", 100)),
    Row("put-few-acks", "The same, with NATS asked for one ack in 1,000", "msg/s",
        PUT, nats("peers.nats_publish:few_acks", 100, key="rate")),
    Row("put-keyed", "Pipelined `put`, 100 B, a shard key and a tag on each", "msg/s",
        figure("ours.sending:keyed", key="rate"), NATS_KEYED, Target(5), Target(15)),
    Row("put-1k", "Pipelined `put`, 1 KiB", "msg/s", PUT_1K, nats("peers.nats_publish:pipelined", 1024), Target(2.5)),
    Row("put-1k-packed", "The same, with NATS's batches packed by hand", "msg/s",
        PUT_1K, nats("peers.nats_publish:packed", 1024)),
    Row("put-1k-disk", "The same, against three writers on the disk", "MB/s",
        PUT_1K._replace(key="MB/s"), figure("machine.disk:three_writers", label="each writer"), goal=Target(0.8)),
    Row("send", "One send at a time, p50", "ms",
        SEND_P50, nats("peers.nats_publish:one_at_a_time", key="p50"), Target(1.2), Target(0.5)),
    Row("send-p99", "One send at a time, p99", "ms", SEND_P99, nats("peers.nats_publish:one_at_a_time", key="p99")),
    Row("send-bare", "One send at a time, p50, against the machine's limit", "ms",
        SEND_P50, figure("machine.quorum:write", key="p50", label="bare quorum write")),
    Row("send-64", "64 tasks awaiting `send`", "msg/s",
        SEND_64, nats("peers.nats_publish:concurrent", 64),
        Target(2), Target(4)),
    Row("consume", "Consume into message objects, 100 B", "msg/s",
        CONSUME, nats("peers.nats_consume:without_acks"), Target(20), Target(100)),
    Row("consume-api", "With `async for`, against nats-py's own ordered consumer", "msg/s",
        CONSUME._replace(key="async for"),
        nats("peers.nats_consume:without_acks", key="ordered push", label="NATS, ordered push")),
    Row("cli-produce", "CLI `produce`, a million lines", "msg/s",
        figure("ours.command_line:lines", key="produce"), PUT._replace(label="library"), Target(0.5), Target(0.8)),
    Row("cli-consume", "CLI `consume`, a million lines", "msg/s",
        figure("ours.command_line:lines", key="consume"), CONSUME._replace(label="library"), Target(0.5), Target(0.8)),
    Row("cli-consume-disk", "The same, against one `write` of those lines to a new file", "msg/s",
        figure("ours.command_line:lines", key="consume"),
        figure("ours.command_line:lines", key="plain write", label="plain write")),
    Row("kill", "Leader killed to next ack", "ms",
        figure("ours.failover:failover", key="killed"), None, Target(plus=300), Target(plus=50)),
    Row("freeze", "Leader frozen to next ack", "ms",
        figure("ours.failover:failover", key="frozen"), None, Target(plus=1500), Target(plus=500)),
]

IDLE_SEND_P99 = SEND_P99._replace(label="no backlog")

TIMERS = [
    Row("release-level", "Releasing a due backlog of one level, 1 KiB", "msg/s",
        figure("ours.timers:level_backlog", key="release"), PUT_1K._replace(label="pipelined `put`"),
        Target(0.4), Target(0.8)),
    Row("schedule-distinct", "Scheduling a million distinct due times, 100 B", "msg/s",
        figure("ours.timers:distinct_backlog", key="schedule"), NATS_PUT, Target(0.5), Target(2)),
    Row("release-distinct", "Releasing them as a backlog", "msg/s",
        figure("ours.timers:distinct_backlog", key="release"), NATS_PUT, Target(0.5), Target(2)),
    Row("lateness", "Lateness at the consumer, p99, at 5,000 timers a second", "ms",
        figure("ours.timers:lateness", key="p99"), None, Target(plus=25), Target(plus=5)),
    Row("send-in-level", "One send at a time, p99, while a level's backlog is released", "ms",
        figure("ours.timers:sends_in_backlog", "level", key="p99"), IDLE_SEND_P99),
    Row("send-in-distinct", "The same, in a backlog of distinct due times", "ms",
        figure("ours.timers:sends_in_backlog", "distinct", key="p99"), IDLE_SEND_P99),
]

groups = partial(figure, "ours.consumer_groups:many_groups")
pause = partial(figure, "ours.consumer_groups:join_and_leave")
filtered = partial(figure, "ours.consumer_groups:one_percent")
NATS_HANDLER = nats("peers.nats_consume:with_handler")
# A cost that is linear in what is read keeps its rate at ten times the size.
LINEAR = Target(times=1 / FLAT.times)

GROUPS = [
    Row("group-ack", "Consume and acknowledge each message, 100 B", "msg/s",
        figure("ours.consumer_groups:acknowledge"), nats("peers.nats_consume:with_acks"), Target(15), Target(50)),
    Row("group-handler", "`consume` with an async handler", "msg/s",
        figure("ours.consumer_groups:handlers", key="plain"), NATS_HANDLER, Target(2), Target(10)),
    Row("group-ordered", "The same, ordered, with 1,000 shard keys", "msg/s",
        figure("ours.consumer_groups:handlers", key="ordered"), NATS_HANDLER, Target(2), Target(10)),
    Row("group-latency", "Send to handler, p50, at 1,000 a second", "ms",
        figure("ours.consumer_groups:send_to_handler", key="p50"), nats("peers.nats_consume:send_to_handler"),
        Target(1.5), Target(0.5)),
    Row("pause", "Clean join or leave: the longest wait of any message", "ms",
        pause(key="change"), None, Target(plus=200), Target(plus=20)),
    Row("pause-flat", "The same, against a time with no join or leave", "ms",
        pause(key="change"), pause(key="calm", label="no join or leave"), FLAT),
    Row("groups-200", "Deliveries to 200 groups on one topic", "msg/s",
        groups(key="200 groups"), groups(key="20 groups", label="20 groups"), LINEAR),
    Row("filter-tags", "Passing over a million messages, with tags that match 1%", "msg/s",
        filtered(key="tags, large"), filtered(key="tags, small", label="100,000"), LINEAR),
    Row("filter-sql", "The same, with an SQL condition", "msg/s",
        filtered(key="sql, large"), filtered(key="sql, small", label="100,000"), LINEAR),
]

committing = partial(figure, "ours.transactions:committing")
undecided = partial(figure, "ours.transactions:undecided")

TRANSACTIONS = [
    Row("commit-64", "64 tasks committing transactions", "msg/s",
        committing(key="commit"), committing(key="send", label="plain `send`"), Target(0.35), Target(0.5)),
    Row("request", "Request to reply, p50", "ms",
        figure("ours.transactions:request", key="p50"), SEND_P50._replace(label="one send"), Target(3), Target(1.5)),
    Row("undecided-memory", "Memory with 100,000 undecided transactions", "MB",
        undecided(key="MB with all"), undecided(key="MB with none", label="none"), FLAT),
    Row("undecided-sends", "64 tasks awaiting `send`, with those undecided", "msg/s",
        undecided(key="rate with all"), undecided(key="rate with none", label="none"), Target(0.8)),
]

TLS = [
    Row("put-tls", "Pipelined `put` with TLS, 100 B", "msg/s",
        figure("ours.tls:pipelined", 100, key="rate"), PUT._replace(label="plain"), Target(0.7), Target(0.9)),
    Row("put-1k-tls", "Pipelined `put` with TLS, 1 KiB", "msg/s",
        figure("ours.tls:pipelined", 1024, key="rate"), PUT_1K._replace(label="plain"), Target(0.7), Target(0.9)),
    Row("send-tls", "One send at a time with TLS, p50", "ms",
        figure("ours.tls:one_at_a_time", key="p50"), SEND_P50._replace(label="plain")),
]

scan, listing, flood = (partial(figure, f"ours.isolation:{job}") for job in ("cold_scan", "listing", "flood"))
over_quota = partial(figure, "ours.quotas:flood")

SHARING = [
    Row("topics-10k", "Pipelined `put` to 100 of 10,000 topics", "msg/s",
        figure("ours.crowds:topics", key="many"), figure("ours.crowds:topics", key="few", label="only those 100"),
        Target(0.8)),
    Row("topics-10k-all", "Pipelined `put` to all 10,000, in random order", "msg/s",
        figure("ours.crowds:topics", key="all")),
    Row("idle-consumers", "What 2,000 idle consumers add to the three brokers' load", "% of a core",
        figure("ours.crowds:idle_consumers", key="added"), None, Target(plus=5)),
    Row("scan", "One send at a time, p99, beside a cold scan of the log", "ms",
        scan(key="beside"), scan(key="alone", label="alone"), Target(2)),
    Row("scan-rate", "That scan meanwhile", "MB/s", scan(key="its MB/s")),
    Row("listing", "One send at a time, p99, while 10,000 topics are listed over and over", "ms",
        listing(key="beside"), listing(key="alone", label="alone")),
    Row("flood", "A topic's description, p99, beside a flood of sends", "ms",
        flood(key="beside"), flood(key="alone", label="alone")),
    Row("quota", "One send at a time, p99, beside a user who offers ten times its quota of 1 MB/s", "ms",
        over_quota(1, key="beside"), over_quota(1, key="alone", label="alone"), Target(2)),
    Row("quota-10", "The same, with a quota of 10 MB/s", "ms",
        over_quota(10, key="beside"), over_quota(10, key="alone", label="alone"), Target(2)),
]

many_topics, many_groups = (partial(figure, f"ours.scale:{name}") for name in ("topics", "groups"))

SCALE = [
    Row("topics-memory", "A broker's memory with 100,000 empty topics", "MB", many_topics(key="broker MB")),
    Row("topics-state", "Its state store", "MB", many_topics(key="state MB")),
    Row("topics-namesrv", "The name server's memory", "MB", many_topics(key="server MB")),
    Row("topics-listing", "Listing them", "s", many_topics(key="list s")),
    Row("groups-namesrv", "A name server's load with 100 groups of one", "% of a core", many_groups(key="server %")),
    Row("groups-memory", "Its memory", "MB", many_groups(key="server MB")),
]


def _through(api, name, title, unit, measurement, *targets):
    ours, trio = (figure(f"ours.apis:{measurement}", key=f"{name}, {each}") for each in (api, "trio"))
    return Row(f"{name}-{api}", f"{title}, through `{api}`", unit, ours, trio._replace(label="trio"), *targets)


starting = partial(figure, "ours.apis:starting")
BRIDGED = Target(0.6), Target(0.9)

APIS = [
    *(_through(api, *row) for row in [
        ("put", "Pipelined `put`, 100 B", "msg/s", "sending", *BRIDGED),
        ("keyed", "The same with a shard key and a tag", "msg/s", "sending", *BRIDGED),
        ("send", "One send at a time, p50", "ms", "sending", Target(times=1, plus=0.3)),
        ("read", "Consume into message objects", "msg/s", "reading", *BRIDGED),
        ("ack", "Consume and acknowledge each message", "msg/s", "reading", *BRIDGED),
        ("handle", "`consume` with a handler", "msg/s", "reading", *BRIDGED),
    ] for api in ("aio", "blocking")),
    Row("fixture", "The one-broker fixture, with its imports and a first send", "ms",
        starting(key="fixture"), None, Target(plus=300)),
    Row("import", "Python, and `import mqcluster`", "ms", starting(key="mqcluster"), None, Target(plus=200)),
    Row("import-aio", "The same, for `mqcluster.aio`", "ms", starting(key="mqcluster.aio")),
    Row("import-blocking", "The same, for `mqcluster.blocking`", "ms", starting(key="mqcluster.blocking")),
    Row("help", "`mqcluster --help`", "ms", starting(key="help"), None, Target(plus=200)),
]

log = partial(figure, "ours.big_log:grow")
waiting = partial(figure, "ours.timers:ten_million")
MEMORY = Target(plus=150), Target(plus=64)
RESTART = Target(plus=3), Target(plus=1)

HEAVY = [
    Row("memory-1g", "Peak memory, filling to 1 GB of log", "MB", log(key="fill MB at 1"), None, *MEMORY),
    Row("memory-10g", "Peak memory, filling to 10 GB", "MB", log(key="fill MB at 10"), None, *MEMORY),
    Row("memory-flat", "The same, against 1 GB", "MB", log(key="fill MB at 10"), log(key="fill MB at 1"), FLAT),
    Row("restart-memory-1g", "Memory after a restart at 1 GB", "MB", log(key="restart MB at 1"), None, *MEMORY),
    Row("restart-memory-10g", "Memory after a restart at 10 GB", "MB", log(key="restart MB at 10"), None, *MEMORY),
    Row("restart-1g", "Killed to caught up and serving, at 1 GB", "s", log(key="restart s at 1"), None, *RESTART),
    Row("restart-10g", "Killed to caught up and serving, at 10 GB", "s", log(key="restart s at 10"), None, *RESTART),
    Row("restart-flat", "The same, against 1 GB", "s", log(key="restart s at 10"), log(key="restart s at 1"), FLAT),
    Row("seed", "Seeding a new broker with 5 GB", "MB/s",
        log(key="seed MB/s"), log(key="copy MB/s", label="file copy"), Target(0.5)),
    Row("seed-memory", "Peak memory of the new broker", "MB", log(key="seeded MB"), None, *MEMORY),
    Row("seed-source-memory", "Peak memory of the brokers that seed it", "MB", log(key="seeding MB"), None, *MEMORY),
    Row("waiting-memory", "Memory with ten million timers waiting", "MB",
        waiting(key="waiting MB"), waiting(key="idle MB", label="idle"), Target(times=1, plus=50)),
    Row("waiting-kill", "Leader killed to next ack, with ten million waiting", "ms",
        waiting(key="waiting ms"), waiting(key="idle ms", label="idle"), FLAT),
]

with_keys = partial(figure, "ours.lookup:pipelined")
among_ten_million = partial(figure, "ours.lookup:ten_million")

LOOKUP = [
    Row("put-keys", "Pipelined `put`, 100 B, a distinct key for look-up on each", "msg/s",
        with_keys(key="rate"), NATS_KEYED, Target(5), Target(15)),
    Row("put-keys-indexed", "The same for ten million, until the last one is found", "msg/s",
        among_ten_million(key="indexed rate"), NATS_KEYED, Target(5)),
    Row("find", "Look-up by key among them, p50", "ms", among_ten_million(key="p50"), None, Target(plus=10)),
    Row("find-p99", "The same, p99", "ms", among_ten_million(key="p99")),
    Row("show", "Look-up by id among them, p50", "ms", among_ten_million(key="show p50")),
    Row("find-first", "The first look-up, straight after that burst", "s", among_ten_million(key="first s")),
    Row("find-failover", "The first on a new leader, straight after that", "s", among_ten_million(key="failover s")),
    Row("index-memory", "Peak memory meanwhile", "MB", among_ten_million(key="MB"), None, *MEMORY),
]

deduplicated, indexed = (partial(figure, f"ours.sustained:{name}") for name in ("deduplicated", "indexed"))
shop = partial(figure, "ours.shop:shop")
STEADY = Target(0.75)

SUSTAINED = [
    Row("dedup", "A random `dedup_key` on each message, for 60 s", "msg/s", deduplicated(key="rate")),
    Row("dedup-steady", "Its last 10 s", "msg/s",
        deduplicated(key="last"), deduplicated(key="first", label="the first 10 s"), STEADY),
    Row("dedup-memory", "Peak memory meanwhile", "MB", deduplicated(key="MB"), None, *MEMORY),
    Row("keys", "A distinct key for look-up on each, for 40 s and until it is indexed", "msg/s", indexed(key="rate")),
    Row("keys-steady", "Its last 10 s", "msg/s",
        indexed(key="last"), indexed(key="first", label="the first 10 s"), STEADY),
    Row("shop", "16 processes awaiting keyed, deduplicated sends, while two groups consume", "msg/s", shop(key="rate")),
    Row("shop-p99", "From send to handler there, p99", "ms", shop(key="p99")),
]

slow_jobs = partial(figure, "ours.jobs:slow_jobs")
empty_jobs = figure("ours.jobs:empty_jobs", key="rate")
many_members = partial(figure, "ours.jobs:many_members")
celery = partial(figure, "ours.jobs:celery")
rabbitmq = partial(figure, "peers.rabbitmq_celery:rates", label="Celery on RabbitMQ")

JOBS = [
    Row("jobs-idle", "Handlers idle, of 56 on one queue, with jobs of 0.1 to 6 s", "%",
        slow_jobs(key="idle"), None, Target(plus=5), Target(plus=1)),
    Row("jobs-gap", "From a slot coming free to its next job, p99", "ms",
        slow_jobs(key="gap p99"), None, Target(plus=50), Target(plus=5)),
    Row("jobs-empty", "Empty jobs through 8 worker processes", "jobs/s",
        empty_jobs, rabbitmq(key="run"), Target(5)),
    Row("jobs-empty-kafka", "The same, against Kafka's share groups", "jobs/s",
        empty_jobs, figure("peers.kafka_share:empty_jobs", key="rate", label="Kafka"), goal=Target(2)),
    Row("members-elections", "Elections while 2,000 members join and leave one group", "elections",
        many_members(key="elections"), None, Target(plus=0)),
    Row("members-settling", "Until all have joined, or all have left", "s",
        many_members(key="settling"), goal=Target(plus=1)),
    Row("celery-run", "Celery on mqcluster: empty tasks through 8 processes", "tasks/s",
        celery(key="run"), rabbitmq(key="run"), Target(1), Target(2)),
    Row("celery-send", "The same: `delay()`, one at a time", "tasks/s", celery(key="sent"), rabbitmq(key="sent")),
]

grpc = partial(figure, "ours.grpc:rates")
proxy = partial(figure, "peers.rocketmq_proxy:rates", label="RocketMQ with its proxy")

GRPC = [
    Row("grpc-send", "RocketMQ's Java gRPC client: 64 threads sending", "msg/s",
        grpc(key="sent"), proxy(key="sent"), Target(1), Target(2)),
    Row("grpc-receive", "The same: a push consumer on a backlog", "msg/s",
        grpc(key="received"), proxy(key="received"), Target(1), Target(2)),
]
# fmt: on

SUITES = {
    "core": CORE,
    "timers": TIMERS,
    "groups": GROUPS,
    "jobs": JOBS,
    "grpc": GRPC,
    "transactions": TRANSACTIONS,
    "tls": TLS,
    "sharing": SHARING,
    "scale": SCALE,
    "apis": APIS,
    "lookup": LOOKUP,
    "sustained": SUSTAINED,
    "heavy": HEAVY,
}
DEFAULT_SUITES = ["core"]
