"""The head of a reply's frame: the request's id, an error or None, and the result."""

from typing import Any

from mqcluster.protocol.errors import ProtocolError, unpack_error


def read_reply_head(head: tuple[Any, ...]) -> tuple[int, Any]:
    """Return the request's id, and either its `Error` or a result that is not checked yet."""
    match head:
        case (int(request_id), None, result, *_):
            return request_id, result
        case (int(request_id), error, _, *_):
            return request_id, unpack_error(error)
    raise ProtocolError("a reply does not have three fields")
