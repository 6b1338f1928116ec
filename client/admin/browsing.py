"""The dashboard's lists of messages, schedules and quotas, a page at a time."""

from collections.abc import Mapping
from operator import attrgetter

from mqcluster.client.admin.dead_letters import DeadLetter, read_dead_letters
from mqcluster.client.admin.figures import Listing
from mqcluster.client.admin.lookup import LOG_END, LookupAdmin, MessageStory, read_trace
from mqcluster.client.admin.merging import Chunk, MergingAdmin
from mqcluster.client.admin.schedules import ScheduleInfo, read_delayed, read_schedule
from mqcluster.client.message import Message, ReceivedBatch, split_reply
from mqcluster.client.producer.transactions import TransactionInfo, read_half_batches
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.reports import HeldMessage, UserQuota
from mqcluster.protocol.requests.brokers import ListQuotas
from mqcluster.protocol.requests.groups import ListDeadLetters, ListHeldMessages, SubscriptionChoice
from mqcluster.protocol.requests.lookups import FindMessages, ListNewest
from mqcluster.protocol.requests.schedules import ListDelayed, ListSchedules
from mqcluster.protocol.requests.transactions import ListTransactions
from mqcluster.protocol.summary import ROWS_PER_PAGE

Position = tuple[int, int]  # the two numbers of a request's cursor. One that has a single number leaves the first 0
Positions = Mapping[str, Position]  # by broker group
Names = Mapping[str, str]  # the same, for a list that goes by name

_START = (0, 0)


class BrowsingAdmin(LookupAdmin, MergingAdmin):
    """The part of `Admin` that pages through them."""

    async def _newest_messages(self, topic: str, after: Positions) -> Listing[Message, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[Message, Position]:
            page, blob = await self._call_in_full(
                group, ListNewest(topic, None if position == LOG_END else position[1])
            )
            rows = []
            for (header, payload), address in zip(split_reply(page.batches, blob), page.addresses, strict=True):
                messages = list(ReceivedBatch((group.id, group.name), topic, header, payload).messages())
                rows += [(message, (0, address + message.slot)) for message in reversed(messages)]
            return Chunk(rows, None if page.more_before is None else (0, page.more_before), len(blob))

        return await self._merged_page(read, after, LOG_END, lambda message: -message.stored_at.timestamp())

    async def _newest_with_key(self, topic: str, key: str, after: Positions) -> Listing[MessageStory, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[MessageStory, Position]:
            request = FindMessages(topic, key, 0, ROWS_PER_PAGE + 1, *position, backwards=True)
            page, found = await self._look_up(group, request)
            rows = [(read_trace(group, each), (each.position, each.position)) for each in found]
            return Chunk(rows, page.cursor, sum(len(each.payload) for each in found))

        return await self._merged_page(read, after, LOG_END, lambda trace: -trace.sent_at.timestamp())

    async def _dead_letters_after(
        self, name: str, only: SubscriptionChoice, after: Positions
    ) -> Listing[DeadLetter, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[DeadLetter, Position]:
            page, blob = await self._call_in_full(group, ListDeadLetters(name, *position, only))
            positions = [(page.subscription_id, letter.id + 1) for letter in page.letters]
            rows = list(zip(read_dead_letters(group, page, blob), positions, strict=True))
            return Chunk(rows, positions[-1] if rows else None, len(blob))

        return await self._merged_page(read, after, _START, attrgetter("died_at"))

    async def _held_after(self, name: str, after: Positions) -> Listing[HeldMessage, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[HeldMessage, Position]:
            _, skip = position
            page = (await self._call(group, ListHeldMessages(name, ROWS_PER_PAGE + 1, skip))).rows
            rows = [(row, (0, count)) for count, row in enumerate(page, skip + 1)]
            return Chunk(rows, rows[-1][1] if len(rows) > ROWS_PER_PAGE else None, 0)

        return await self._merged_page(read, after, _START, lambda row: -row.held_ms)

    async def _transactions_after(self, state: str | None, after: Positions) -> Listing[TransactionInfo, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[TransactionInfo, Position]:
            _, from_id = position
            reply, blob = await self._call_in_full(group, ListTransactions(from_id))
            rows = []
            for info in read_half_batches(group, reply.rows, blob):
                if state in (None, info.state) and (number := parse_id(group.id, info.id)) >= from_id:
                    rows.append((info, (0, number + 1)))
            then = (0, reply.rows[-1].first_id + len(reply.rows[-1].states)) if reply.rows else None
            return Chunk(rows, then, len(blob))

        return await self._merged_page(read, after, _START, attrgetter("stored_at"))

    async def _delayed_after(self, topic: str | None, after: Positions) -> Listing[Message, Positions]:
        async def read(group: BrokerGroup, position: Position) -> Chunk[Message, Position]:
            page, blob = await self._call_in_full(group, ListDelayed(topic, *position, ROWS_PER_PAGE + 1))
            rows = [
                (read_delayed(group, row, payload), (row.due_ms, row.position))
                for row, payload in split_reply(page.rows, blob)
            ]
            return Chunk(rows, rows[-1][1] if rows else None, len(blob))

        return await self._merged_page(read, after, _START, attrgetter("due_at"))

    async def _schedules_after(self, after: Names) -> Listing[ScheduleInfo, Names]:
        async def read(group: BrokerGroup, name: str) -> Chunk[ScheduleInfo, str]:
            page = (await self._call(group, ListSchedules(name))).rows
            rows = [(read_schedule(group, row), row.name) for row in page]
            return Chunk(rows, page[-1].name if page else None, sum(len(row.payload) for row in page))

        return await self._merged_page(read, after, "", attrgetter("name"))

    async def _quotas_after(self, after: Names) -> Listing[UserQuota, Names]:
        async def read(group: BrokerGroup, name: str) -> Chunk[UserQuota, str]:
            page = (await self._call(group, ListQuotas(name))).rows
            return Chunk([(row, row.user) for row in page], page[-1].user if page else None, 0)

        return await self._merged_page(read, after, "", attrgetter("user"))
