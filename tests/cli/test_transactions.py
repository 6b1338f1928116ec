"""`txn` and `request`, beside a program that uses the library."""

import json
from functools import partial

import trio

import mqcluster
from mqcluster.protocol.util.tasks import background


async def test_an_operator_decides_parked_transactions(shell):
    options = ["--transaction-timeout", "10ms", "--transaction-check-interval", "10ms", "--transaction-check-max", "2"]
    shell.group(1, options)
    ids = []
    async with mqcluster.connect(shell.servers) as client, background() as nursery:
        for body in ("commit", "rollback", "resume"):
            async with client.transaction("t", body, producer_group="shop") as txn:
                txn.defer()
            ids.append(txn.id)
        nursery.start_soon(client.answer_checks, "shop", lambda message: mqcluster.Decision.UNKNOWN)
        await trio.to_thread.run_sync(shell.until, lambda: shell.run("txn", "list")[0].count(b"parked") == 3)
    records = map(json.loads, shell.run("txn", "list", "--json")[0].splitlines())
    assert [(r["id"], r["state"], r["checks"], r["offset"]) for r in records] == [(i, "parked", 2, None) for i in ids]
    for verb, transaction_id in zip(("commit", "rollback", "resume"), ids, strict=True):
        shell.run("txn", verb, transaction_id)
    assert "already rolled back" in shell.fail("txn", "commit", ids[1])
    _, row = shell.run("txn", "list")[0].decode().splitlines()
    assert row.split()[:5] == [ids[2], "undecided", "0", "shop", "t"]
    assert shell.bodies("t") == [b"commit"]


async def test_request_prints_the_reply_or_the_error(mq, topic):
    def respond(message):
        if message.tag == "bad":
            raise ValueError("no\x1b[2J")
        return message.body.upper()

    async def run(*arguments, **options):
        return await trio.to_thread.run_sync(partial(mq.run, "request", topic, *arguments, **options))

    assert "responder is running" in (await run("x", "--timeout", "1s", status=1))[1]
    async with mqcluster.connect(mq.servers) as client, background() as nursery:
        nursery.start_soon(partial(client.respond, topic, respond, group=topic))
        assert await run("sku") == (b"SKU\n", "")
        assert await run(stdin=b"a\nb\xff") == (b"A\nB\xff\n", "")
        assert r"ValueError: no\x1b[2J" in (await run("x", "--tag", "bad", status=1))[1]
