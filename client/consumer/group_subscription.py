"""Reading a topic as a member of a group, message by message."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager
from itertools import chain

from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.consumer.subscription import Subscription
from mqcluster.client.message import Message
from mqcluster.protocol.util.clock import current_clock


class GroupSubscription(Subscription):
    """What `subscribe` gives in a consumer group. Asking for the next message ends the isolation of the last."""

    def __init__(self, membership: GroupMembership, timeout_s: float) -> None:
        self._clock = current_clock()
        self._membership = membership
        self._timeout_s = timeout_s
        self._held_back: Message | None = None  # taken, but not handed out; a cancelled wait leaves it here

    @property
    def member_id(self) -> str:
        return self._membership.join_info.member_id

    @property
    def topic_exists(self) -> bool:
        return self._membership.topic_exists

    async def _iterate(self) -> AsyncGenerator[Message, None]:
        membership = self._membership
        monotonic = self._clock.monotonic
        while True:
            message = None if membership.current.has_suspects else membership.current.take()
            if message is None and (message := await self._next()) is None:
                return
            yield message
            # The rest of a plain batch, without the calls that would double the time that each message takes.
            member = membership.current
            if not member.has_suspects and monotonic() < member.slice_ends_at:
                batch, unread = member.prefetched.rest_of_batch()
                for message, message.slot, message.body in unread:
                    message.batch = batch
                    yield message
                    if monotonic() >= member.slice_ends_at:
                        break

    async def _receive(self, limit: int) -> list[Message]:
        if (first := await self._next(limit)) is None:
            return []
        member = self._membership.member_of(first)
        if member.has_suspects:
            return [first]
        return [first, *member.prefetched.take_many(limit - 1)]

    async def _available(self, wanted: int) -> Iterable[Message]:
        if (first := await self._next(wanted)) is None:
            return ()
        member = self._membership.member_of(first)
        return [first] if member.has_suspects else chain([first], iter(member.prefetched.take, None))

    def _giving_up_after(self, wait_s: float) -> AbstractContextManager[object]:
        return self._membership.giving_up_after(wait_s)

    async def commit(self) -> None:
        await self._membership.commit(self._timeout_s)

    def _take(self) -> Message | None:
        """Return the next message of the present time slice."""
        return self._membership.current.take()

    async def _next(self, wanted: int = 1) -> Message | None:
        """Wait for the first of some messages. It is safe to hand out, and isolated if it is a suspect."""
        membership = self._membership
        membership.messages_each = max(wanted, 1)
        if membership.current.has_suspects:
            await membership.current.end_isolation()
        while True:
            message = self._held_back or self._take() or await membership.wait()
            self._held_back = message
            if message is None:
                return None
            member = membership.member_of(message)
            if member.has_suspects and member.is_suspect(message):
                await member.committer.begin_isolation(message)
            await member.until_leased()
            self._held_back = None
            if member.may_handle(message):
                return message
            member.prefetched.put_back(message)
            await member.end_isolation()
