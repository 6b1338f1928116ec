"""One term of this broker as leader, for the work that must end when it stops leading."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

import trio

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import NotLeader
from mqcluster.replication.proposer import OnResult, Proposal, Result


class Proposals(Protocol):
    """The two ways to have a command replicated. `Node` has both, and so has `Term`."""

    def submit(self, command: Proposal[object], blob: Buffer, done: OnResult, origin: Hashable = None) -> None: ...
    async def execute(self, command: Proposal[Result], blob: Buffer = b"") -> Result: ...


class Term:
    """Proposes commands for as long as this broker leads in one Raft term, and never after.

    A command that is built from what a leader remembers must not be proposed in a later term, even by the same broker:
    another leader may have changed the state in between.
    """

    def __init__(self, number: int, proposals: Proposals) -> None:
        self.number = number
        self.ended = False
        self._proposals = proposals
        self._scopes: set[trio.CancelScope] = set()

    def submit(self, command: Proposal[object], blob: Buffer, done: OnResult, origin: Hashable = None) -> None:
        """Replicate a command, and call `done` with its result. Once the term has ended, raise `NotLeader`."""
        self._check_not_ended()
        self._proposals.submit(command, blob, done, origin)

    async def execute(self, command: Proposal[Result], blob: Buffer = b"") -> Result:
        """Replicate a command, and return its result or raise its refusal.

        When the term ends, a caller inside its block is cancelled. Any other gets `NotLeader`, or `Deposed` if the
        command may still take effect.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_not_ended()
        return await self._proposals.execute(command, blob)

    @contextmanager
    def until_ended(self) -> Iterator[None]:
        """Cancel the block when the term ends. The code after the block then runs as usual."""
        with trio.CancelScope() as scope:
            if self.ended:
                scope.cancel()
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def end(self) -> None:
        """Only the node calls this."""
        self.ended = True
        for scope in self._scopes:
            scope.cancel()

    def _check_not_ended(self) -> None:
        if self.ended:
            raise NotLeader(f"this broker no longer leads in term {self.number}")
