"""How a request finds the method that handles it.

To add a request, declare it in `protocol/requests/`, and write a method marked `@handles` in one of the classes of
`cluster/handlers/`. Its right and its feature level are checked before that method is called.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar, get_type_hints

from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Error, pack_error
from mqcluster.protocol.requests.base import ReplyT, Request
from mqcluster.protocol.schema import to_plain
from mqcluster.protocol.util.supervisor import Part

Owner = TypeVar("Owner")
RequestT = TypeVar("RequestT", bound=Request[Any])
Method = TypeVar("Method", bound=Callable[..., Any])

_NO_BLOB = memoryview(b"")


class Exchange:
    """One request's surroundings: who made it, the blob that came with it, and the way back."""

    __slots__ = ("blob", "connection", "reply_blob", "request_id")

    def __init__(self, connection: ConnectionContext, request_id: int, blob: memoryview) -> None:
        self.connection = connection
        self.request_id = request_id
        self.blob = blob
        self.reply_blob: Buffer | None = None  # a handler whose reply carries messages puts them here

    @property
    def user(self) -> User:
        return self.connection.user

    def take_blob(self) -> memoryview:
        """The exchange lasts until the reply, and need not keep the blob that long."""
        blob = self.blob
        self.blob = _NO_BLOB
        return blob

    def reply(self, reply: object, blob: Buffer = b"") -> None:
        self.connection.transport.send((self.request_id, None, to_plain(reply)), blob)

    def fail(self, error: Error) -> None:
        self.connection.transport.send((self.request_id, pack_error(error), None))

    def fail_unexpectedly(self, declaration: type, raised: BaseException) -> None:
        """End only this request, with an error that the client does not repeat at the next broker."""
        self.fail(self.connection.supervisor.absorb(Part.REQUEST, f"the request {declaration.__name__}", raised))


class Handler(NamedTuple):
    """A method that handles one kind of request."""

    run: Callable[[Any, Exchange], Any]
    returns_reply: bool  # otherwise it sends its own replies, through the exchange


Handlers = dict[type, Handler]

# The requests that are handled in the order of their arrival, and without a task of their own.
HANDLED_AT_ONCE: set[type] = set()


def handles(
    declaration: type[Request[ReplyT]],
) -> Callable[
    [Callable[[Owner, RequestT, Exchange], Coroutine[Any, Any, ReplyT]]],
    Callable[[Owner, RequestT, Exchange], Coroutine[Any, Any, ReplyT]],
]:
    """Mark the method that takes a request and returns its reply. It refuses by raising `Refused`."""
    return lambda method: _marked(method, declaration, returns_reply=True)


def handles_as_stream(
    declaration: type[Request[Any]],
) -> Callable[
    [Callable[[Owner, RequestT, Exchange], Awaitable[None]]], Callable[[Owner, RequestT, Exchange], Awaitable[None]]
]:
    """Mark a method that sends any number of replies itself."""
    return lambda method: _marked(method, declaration, returns_reply=False)


def handles_at_once(
    declaration: type[Request[Any]],
) -> Callable[[Callable[[Owner, RequestT, Exchange], None]], Callable[[Owner, RequestT, Exchange], None]]:
    """Mark a method that never waits. If the request has a reply, the method arranges for it to be sent."""
    HANDLED_AT_ONCE.add(declaration)
    return lambda method: _marked(method, declaration, returns_reply=False)


def _marked(method: Method, declaration: type, *, returns_reply: bool) -> Method:
    # mypy checks the reply's type against the declaration, but it cannot check the request's as well.
    if get_type_hints(method)["request"] is not declaration:
        raise TypeError(f"{method.__qualname__} must take `request: {declaration.__name__}`")
    vars(method).update(handled_request=declaration, returns_reply=returns_reply)
    return method


def find_handlers(parts: Iterable[object]) -> Handlers:
    """Return the marked methods of these objects, by the type of request that each handles."""
    handlers: Handlers = {}
    for part in parts:
        for name, member in vars(type(part)).items():
            if (declaration := getattr(member, "handled_request", None)) is not None:
                assert declaration not in handlers, f"{declaration.__name__} has two handlers"
                handlers[declaration] = Handler(getattr(part, name), member.returns_reply)
    return handlers
