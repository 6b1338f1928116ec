"""Members come and go, handlers fail and the lead moves, all at once."""

import random
from collections import Counter, defaultdict

import pytest
import trio
from support import find_leader, until, until_all_follow

import mqcluster
from mqcluster.client.consumer import membership
from tests.cluster.groups.members import feed, until_feed

SEED = 1
ROUNDS = 9
MESSAGES_PER_ROUND = 120
KEYS = 24


@pytest.mark.parametrize("ordered", [False, True])
async def test_every_attempt_is_made_exactly_once_while_members_leave_cleanly(group, monkeypatch, ordered):
    monkeypatch.setattr(membership, "_CANCELLED_EXIT_S", 30)
    chance, attempts, finished, scopes = random.Random(SEED), Counter(), defaultdict(list), []

    async def handler(message):
        number = int(message.body)
        attempts[number, message.attempt] += 1
        await trio.sleep(chance.random() / 200)
        if number % 5 == 0 and message.attempt < 3:
            message.retry()
        else:
            finished[message.shard_key].append(number)

    async def run_member(scope):
        async with mqcluster.connect(group.addresses) as own:
            with scope:
                await own.consume("t", handler, group="g", ordered=ordered, concurrency=3, prefetch=16)

    async with mqcluster.connect(group.addresses) as client, trio.open_nursery() as nursery:
        await client.admin.create_topic("t", 6)
        await client.admin.update_group("g", retry_delays="5ms", topic="t", tags="*")
        for turn in range(ROUNDS):
            scopes.append(trio.CancelScope())
            nursery.start_soon(run_member, scopes[-1])
            async with client.producer() as producer:
                for number in range(turn * MESSAGES_PER_ROUND, (turn + 1) * MESSAGES_PER_ROUND):
                    await producer.put("t", str(number), shard_key=str(number % KEYS))
            await trio.sleep(chance.random() / 20)
            if len(scopes) > 2:
                scopes.pop(chance.randrange(3)).cancel()
            if turn % 3 == 2:
                await until_all_follow(client)
                leader = await find_leader(client)
                await client.admin.transfer(next(address for address in group.addresses if address != leader))
        await until(lambda: sum(map(len, finished.values())) >= ROUNDS * MESSAGES_PER_ROUND)
        await until_feed(client, lambda info: not info.lag)
        assert (await feed(client)).dead_letters == 0
        for scope in scopes:
            scope.cancel()
    everything = range(ROUNDS * MESSAGES_PER_ROUND)
    assert attempts == {(n, attempt): 1 for n in everything for attempt in ((1,) if n % 5 else (1, 2, 3))}
    if ordered:
        assert finished == {str(key): list(everything[key::KEYS]) for key in range(KEYS)}
