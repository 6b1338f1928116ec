"""Every error of mqcluster, and how a refusal crosses the wire."""

from typing import NamedTuple


class Error(Exception):
    """The base of every error that mqcluster raises."""


class Refused(Error):
    """The request had no effect: nothing was stored or changed, and nothing will be."""


class InvalidRequest(Refused, ValueError):
    """An argument is malformed."""


class LimitExceeded(InvalidRequest):
    """An argument is past a stated limit."""


class NotFound(Refused):
    """The topic, broker or message does not exist."""


class Conflict(Refused):
    """The request contradicts the group's present state."""


class DiskFull(Refused):
    """The group has too little disk space to take more messages."""


class AccessDenied(Refused):
    """One side could not prove that it holds the secret."""


class Unavailable(Refused):
    """The deadline passed before any leader received the request."""


class GroupReplaced(Refused):
    """A restored or new broker group has taken the place of the one that this client knew. Connect again."""


class UnknownOutcome(Error):
    """The request reached a broker, but no answer came in time. It may or may not have taken effect."""


class InternalError(UnknownOutcome):
    """The server met a bug or a disk error while it handled the request. The library does not repeat the request."""


class RequestFailed(Error):
    """The responder's handler raised an exception, which the text describes."""


class ProtocolError(Error):
    """The other side sent something that is not mqcluster's protocol."""


class BrokerFailed(Error):
    """A broker cannot start, or cannot go on."""


class Damaged(BrokerFailed):
    """Stored bytes failed their checksum, or are missing."""


# The client library handles the rest itself, so programs do not see them.


class ConnectionLost(Error):
    """A connection closed, or could not be made."""


class NotLeader(Refused):
    """This broker does not lead, and did not act on the request."""


class Deposed(Error):
    """This broker lost the lead while the request was being replicated."""


class OutOfSequence(Refused):
    """An earlier request of this producer has not arrived."""


class ProducerExpired(Refused):
    """The group no longer remembers this producer or this request."""


class Slowed(Error):
    """Not a failure: the request waits for its user's quota, and its reply is still to come."""


class SendAgain(Slowed):
    """Not a failure: a waiting request's bytes were dropped, and its turn has come. Repeat it with the same id."""


class Redirect(Refused):
    """The broker was reached under another address than its own. The error's text is its own address."""


_BY_NAME: dict[str, type[Error]] = {
    kind.__name__: kind for kind in [*globals().values()] if isinstance(kind, type) and issubclass(kind, Error)
}


class PackedError(NamedTuple):
    """An error as it crosses the wire."""

    name: str  # of its class
    text: str


def pack_error(error: Error) -> PackedError:
    return PackedError(type(error).__name__, str(error))


def unpack_error(packed: object) -> Error:
    """Return the error that was packed. One of a class that this release lacks becomes a plain `Error`."""
    match packed:
        case (str(name), str(text), *_):
            return _BY_NAME.get(name, Error)(text)
    return ProtocolError(f"an error is malformed: {packed!r:.80}")
