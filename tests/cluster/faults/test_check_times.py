import pytest
from support import lone_broker, take

from mqcluster import Decision
from mqcluster.protocol.util.tasks import background
from mqcluster.replication.clock import GroupClock

MONTH_MS = 30 * 86_400_000


@pytest.mark.parametrize("doubts", [0, 1], ids=["first check", "next check"])
async def test_one_clock_that_is_ahead_does_not_put_off_a_check(tmp_path, monkeypatch, doubts):
    answers = iter([*[Decision.UNKNOWN] * doubts, Decision.COMMIT])

    def hear_only_a_clock_that_is_ahead():
        """With the third broker unheard, the group's time is known only to lie between the two."""
        monkeypatch.setattr(GroupClock, "latest_ms", lambda self, now: self.earliest_ms(now) + MONTH_MS)

    async with lone_broker(tmp_path / "b", transaction_timeout=0.05, transaction_check_interval=0.05) as broker:
        client = broker.client
        if not doubts:
            hear_only_a_clock_that_is_ahead()
        async with client.transaction("t", b"credit", producer_group="p") as transaction:
            transaction.defer()
        hear_only_a_clock_that_is_ahead()
        async with background() as nursery, client.subscribe("t") as messages:
            nursery.start_soon(client.answer_checks, "p", lambda message: next(answers))
            assert [message.id for message in await take(messages, 1)] == [transaction.id]
