"""The ways in which `consume` reads: with or without a group, and printing or running a command."""

import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.cli.io.acking_printer import Printer
from mqcluster.cli.io.bodies import for_stdout, join_lines
from mqcluster.cli.io.streams import stdout_is_closed, writing_behind
from mqcluster.cli.io.terminal import Progress, counted, say
from mqcluster.cli.runtime.shell_command import Failure, run_for
from mqcluster.cli.runtime.signals import Drain
from mqcluster.client.client import Client
from mqcluster.client.consumer.handler_loop import HandlerLoop
from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.consumer.options import Reading, ReadOptions
from mqcluster.client.consumer.reader import Reader
from mqcluster.client.consumer.subscription import Subscription
from mqcluster.client.json_forms import messages_jsonl
from mqcluster.client.message import Message
from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.tasks import background

_PER_WRITE = 2048  # messages


@dataclass
class ConsumeRun:
    """One run of `consume`. Each public method is one way to read, and counts the messages in `taken`."""

    topics: tuple[str, ...]
    options: ReadOptions
    count: int | None
    drain: Drain
    taken: int = 0
    running: set[str] = field(default_factory=set)  # the ids of the messages whose commands are running

    async def print_without_group(self, client: Client, *, jsonl: bool) -> None:
        async with self._subscribe(client, None) as subscription:
            assert isinstance(subscription, Reader)
            async with writing_behind() as write:
                if jsonl:
                    await self._print(subscription, lambda got: write(messages_jsonl(got)))
                else:
                    await self._print_bodies(subscription, write)

    async def print_in_group(self, client: Client, group: str, *, jsonl: bool) -> None:
        printer = Printer(jsonl=jsonl)
        taking = trio.CancelScope()
        async with self._subscribe(client, group) as subscription:
            with self.drain.allowed(taking.cancel):
                with taking:
                    await self._print(subscription, printer.print)
                await printer.finish_line()

    async def execute_without_group(self, client: Client, command: str) -> None:
        async with self._subscribe(client, None) as subscription:
            while self.taken != self.count and not self.drain.begun and (message := await anext(subscription, None)):
                self.taken += 1
                with self.drain.allowed(self._say_what_runs):
                    if (failure := await self._run(command, message)) is not None:
                        raise Error(
                            f"the --exec command {failure.how} for message {message.id} (queue {message.queue}, "
                            f"offset {message.offset}), so reading stopped there. To retry failures, give --group."
                        )

    async def execute_in_group(self, client: Client, group: str, command: str, concurrency: int) -> None:
        # `client.consume` can be ended only by cancelling it, which does not wait to learn that the work committed.
        reading = Reading(client._cluster, self.topics, client._timeout_s, **self.options)
        member = reading.membership(group)

        async def handle(commands: trio.Nursery, message: Message) -> None:
            self.taken += 1
            if self.taken == self.count:
                member.stop()
            # A handler is shielded from cancellation, so the command runs where Ctrl-C reaches it.
            finished = trio.Event()
            commands.start_soon(_run_and_report, member, partial(self._run, command), message, finished)
            await finished.wait()

        def stop() -> None:
            member.stop()
            self._say_what_runs()

        async with reading.joined(member):
            self._say_if_missing(member.topic_exists)
            if self.count != 0:
                with self.drain.allowed(stop):
                    async with background() as commands:
                        await HandlerLoop(member, partial(handle, commands), concurrency, drain_s=math.inf).run()

    async def _run(self, command: str, message: Message) -> Failure | None:
        self.running.add(message.id)
        try:
            return await run_for(command, message)
        except BaseException:
            say(f"The command for message {message.id} was cut short.")
            raise
        finally:
            self.running.discard(message.id)

    def _say_what_runs(self) -> None:
        if self.running:
            ids = ", ".join(sorted(self.running))
            say(f"Waiting for {counted(len(self.running), 'command')}: {ids}. A second SIGTERM does not wait.")

    @asynccontextmanager
    async def _subscribe(self, client: Client, group: str | None) -> AsyncIterator[Subscription]:
        async with client.subscribe(self.topics, group=group, **self.options) as subscription:
            self._say_if_missing(subscription.topic_exists)
            # A closed pipe must not leave the subscription's block as an exception, which the group takes for a crash.
            with suppress(BrokenPipeError):
                yield subscription

    def _say_if_missing(self, topic_exists: bool) -> None:
        if topic_exists:
            return
        if len(self.topics) == 1:
            say(f"There is no topic {self.topics[0]!r} yet. Waiting for it.")
        else:
            say("Not all of those topics exist yet. Reading those that do, and waiting for the others.")

    async def _print_bodies(self, subscription: Reader, write: Callable[[bytes], Awaitable[None]]) -> None:
        """The fast way to print. It makes no `Message`, and holds one batch's bodies at a time to reuse memory."""
        with _progress() as progress:
            while self.taken != self.count and (batches := await subscription.receive_batches()):
                pieces = []
                for batch in batches:
                    bodies = batch.bodies()
                    if self.count is not None:
                        bodies = bodies[: self.count - self.taken]
                    pieces.append(join_lines(for_stdout(bodies)))
                    self.taken += len(bodies)
                await write(b"".join(pieces))
                progress.update(f"Read {counted(self.taken, 'message')}", now=True)

    async def _print(self, subscription: Subscription, write: Callable[[list[Message]], Awaitable[None]]) -> None:
        with _progress() as progress:
            while (wanted := self._next_write_size()) and (received := await subscription.receive(wanted)):
                await write(received)
                self.taken += len(received)
                progress.update(f"Read {counted(self.taken, 'message')}", now=True)

    def _next_write_size(self) -> int:
        """It asks for no more than it will print, so that the rest are free for a group's other members."""
        return _PER_WRITE if self.count is None else min(_PER_WRITE, self.count - self.taken)


def _progress() -> Progress:
    return Progress(wanted=not sys.stdout.isatty() and sys.stdout.seekable())


async def _run_and_report(
    member: GroupMembership, run: Callable[[Message], Awaitable[Failure | None]], message: Message, finished: trio.Event
) -> None:
    """Run the command, and acknowledge or retry the message by its exit status."""
    try:
        if (failure := await run(message)) is None:
            message.ack()
        elif stdout_is_closed():  # every message would fail, through no fault of its own
            message.release()
            member.stop()
        else:
            message.retry(": ".join(filter(None, (f"the command {failure.how}", failure.stderr_tail))))
            say(f"The command {failure.how} for message {message.id}, on attempt {message.attempt}.")
    except BaseException:
        message.release()  # or the consumer would acknowledge it
        raise
    finally:
        finished.set()
