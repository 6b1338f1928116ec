"""Drivers: programs that run the workloads through one client library each. A driver lives as long as its cluster.

A driver prints `[]` when it is ready. A request is a line, `VERB ADDRESS TOPIC SECONDS ARGUMENT`. The reply is a line
with a JSON list of numbers; any other line says what failed. The topic `name*N` stands for N topics.

    Verb      Argument              Reply
    put       body size             messages stored, rate
    records   a file of records     the same. A line has a body, a key and a tag, each in base64
    spread                          the same, over N topics
    tasks     connections           the same, from 64 tasks
    commit    connections           the same, in transactions
    consume                         the same, of reading what it has first stored
    together                        the same, of storing and reading at once
    release   due time, Unix ms     the same, of the timers' arrival
    dedup                           the same, of 100 B with a random deduplication key each
    till      start, "-"            the same as a till of `ours/shop_process.py`. Only in Python
    watch     start, a group        the same as a group of it. The start is a monotonic time
    send      messages a second     messages stored, then each one's seconds
    hold                            nothing. It connects, stores a message, and keeps the connection
    resume                          the seconds until that connection has stored another

The native driver also does the admin: `create` (with a job's kind), `leader`, `stored` and `delete`.
"""
