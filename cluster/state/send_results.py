"""What became of each batch of a send. Results are remembered in the state, so a refusal is a code and not a text."""

from enum import StrEnum
from typing import Any, NamedTuple

from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.errors import Conflict, DiskFull, Error, InvalidRequest, Refused, unpack_error
from mqcluster.protocol.layouts import no_such_topic


class RefusalCode(StrEnum):
    """Why a batch was not stored. The values are stored, and the comments name the arguments."""

    NO_TOPIC = "no-topic"  # topic
    NO_QUEUE = "no-queue"  # topic, queue, how many it has
    DEDUP_COUNT = "dedup-count"  # key, the first send's count of messages, this one's
    AFTER_REFUSAL = "after-refusal"
    NO_ROOM = "no-room"  # topic
    STORED_TEXT = "stored-text"  # an error's name and text, which is what 0.1.0 remembered


class BatchRefusal(NamedTuple):
    """A batch that was not stored."""

    code: RefusalCode
    arguments: tuple[Any, ...] = ()

    def to_error(self) -> Error:
        """Put it in words. These may change, since they are not stored."""
        match self.code:
            case RefusalCode.NO_TOPIC:
                return no_such_topic(*self.arguments)
            case RefusalCode.NO_QUEUE:
                topic, queue, queues = self.arguments
                return InvalidRequest(f"topic {topic!r} has no queue {queue}. Its queues are 0 to {queues - 1}.")
            case RefusalCode.DEDUP_COUNT:
                dedup_key, first_count, count = self.arguments
                return Conflict(
                    f"the dedup_key {dedup_key!r} was used for a send of {first_count} messages, so this one of "
                    f"{count} was not stored. Give each different send its own key."
                )
            case RefusalCode.AFTER_REFUSAL:
                return Refused("an earlier send of this producer was refused, so this one was not stored.")
            case RefusalCode.NO_ROOM:
                (topic,) = self.arguments
                return DiskFull(
                    f"there is no room for more of topic {topic!r}, so its sends are refused. Reading still works. "
                    f"To see what holds it, run: mqcluster topic show '{topic}'"
                )
            case RefusalCode.STORED_TEXT:
                return unpack_error(self.arguments)


class SplitResult(NamedTuple):
    """A batch in which some messages repeated their deduplication keys."""

    parts: tuple[Outcome | BatchRefusal, ...]  # for its messages, in order. A refusal is of one


BatchResult = Outcome | BatchRefusal | SplitResult
SendResult = tuple[BatchResult, ...]


def read_batch_result(plain: Any) -> BatchResult:
    """Read a stored result. An outcome starts with a number, a refusal with its code, and a split one with an array."""
    if isinstance(plain[0], int | str):
        return _read_part(plain)
    return SplitResult(tuple(map(_read_part, plain[0])))


def _read_part(plain: Any) -> Outcome | BatchRefusal:
    if isinstance(plain[0], int):
        return Outcome(*plain[: len(Outcome._fields)])
    code, arguments, *_ = plain
    if isinstance(arguments, str):
        return BatchRefusal(RefusalCode.STORED_TEXT, (code, arguments))
    return BatchRefusal(RefusalCode(code), arguments)
