"""RocketMQ's frames: a length, a header's form and length, the header in JSON or binary, and a body."""

import json
import struct
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mqcluster.protocol.errors import InvalidRequest, ProtocolError
from mqcluster.protocol.limits import KIB, MAX_BODY_BYTES
from mqcluster.protocol.net.frames import Decoder

# JSON may spend six bytes on each of the properties' 32 KiB.
MAX_HEADER_BYTES = 256 * KIB
# A body that is a little too large is read, so that its sender is told the limit.
MAX_FRAME_BYTES = 4 * MAX_BODY_BYTES
MAX_DOCUMENT_BYTES = 512 * KIB

# The bits of a frame's flags.
RESPONSE = 1
ONE_WAY = 2

JAVA = "JAVA"
GO = "GO"

# Clients send SQL filters only to a broker from 4.1 on. This is 4.9.8's number.
_VERSION = 409
_OTHER_LANGUAGE = 7
_LANGUAGES = {0: JAVA, 9: GO}  # by their numbers in a binary header
_LENGTHS = struct.Struct(">II")  # the size of all after this field; one byte of header form, and three of header size
_BINARY = 1
_FIXED = struct.Struct(">HBhiiI")  # code, language, version, opaque, flags, the remark's length
_SHORT = struct.Struct(">H")
_INT = struct.Struct(">I")
_JSON_START = f'{{"language":"OTHER","version":{_VERSION},"code":%d,"opaque":%d,"flag":%d'
_JSON_RECEIPT = _JSON_START + ',"extFields":{"msgId":"%s","queueId":"%d","queueOffset":"%d"}}'

_read_json = json.JSONDecoder(strict=False).decode
to_json = json.JSONEncoder(separators=(",", ":")).encode


class Request(NamedTuple):
    """A frame from a client: RocketMQ's `RemotingCommand`. Its methods read the header's fields, and check them."""

    code: int
    opaque: int  # the request's id, which its response repeats
    flags: int
    binary: bool  # whether the header was binary, and not JSON
    fields: dict[str, str]  # RocketMQ's extFields
    body: bytes
    header_bytes: int
    language: object  # of the client, as it gives it

    def text(self, name: str) -> str:
        try:
            return self.fields[name]
        except KeyError:
            raise InvalidRequest(f"request {self.code} lacks its field {name!r}.") from None

    def number(self, name: str, default: int | None = None) -> int:
        if default is not None and name not in self.fields:
            return default
        return to_number(name, self.text(name))

    def natural(self, name: str) -> int:
        if (number := self.number(name)) < 0:
            raise InvalidRequest(f"{name} cannot be {number}. Give 0 or more.")
        return number

    def document(self) -> "Document":
        if len(self.body) > MAX_DOCUMENT_BYTES:
            raise InvalidRequest(f"the body of request {self.code} is over the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
        try:
            return Document(_read_json(self.body.decode()))
        except (ValueError, RecursionError):
            raise InvalidRequest(f"the body of request {self.code} is not JSON.") from None


class Document:
    """A JSON object from a client, whose members are checked as they are read."""

    def __init__(self, value: Any) -> None:
        self._members: dict[str, Any] = _typed("a request's body", value, dict)

    def text(self, name: str, default: str | None = None) -> str:
        value = self._members.get(name)
        return _valid(_typed(name, default if value is None else value, str))

    def is_choice(self, name: str, choice: str, number: int) -> bool:
        """Tell whether an enumeration has this value. Most clients give its name, and the C++ client its number."""
        value = self._members.get(name)
        return value == number if type(value) is int else self.text(name, "").upper() == choice

    def natural(self, name: str) -> int:
        if not 0 <= (number := _typed(name, self._members.get(name), int)) < 2**63:
            raise InvalidRequest(f"{name} is out of range.")
        return int(number)

    def part(self, name: str) -> "Document":
        return Document(self._members.get(name))

    def parts(self, name: str) -> list["Document"]:
        return list(map(Document, _typed(name, self._members.get(name) or [], list)))


def _typed(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise InvalidRequest(f"{name} must be a JSON {kind.__name__}, not {type(value).__name__}.")
    return value


def _valid(text: str) -> str:
    """Half of a surrogate pair becomes a question mark, as it does when Java encodes it."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_number(name: str, text: str) -> int:
    try:
        if len(text) <= 20 and -(2**63) <= (number := int(text)) < 2**63:
            return number
    except ValueError:
        pass
    raise InvalidRequest(f"{name} must be a whole number, not {text!r:.40}.")


class RequestDecoder(Decoder):
    """Takes the place of a `Connection`'s own decoder. It holds only bytes that have arrived."""

    def __init__(self, on_partial: Callable[[int], None] = lambda size_bytes: None) -> None:
        super().__init__()
        self.frames: deque[Request] = deque()
        self._on_partial = on_partial  # told the size of a frame that has begun, which it may refuse

    def feed(self, data: bytes) -> None:
        self._pieces.append(data)
        self.missing_bytes -= len(data)
        if self.missing_bytes > 0:
            return
        data = b"".join(self._pieces)
        start = 0
        while (end := start + _LENGTHS.size) <= len(data):
            size_bytes, form_and_size = _LENGTHS.unpack_from(data, start)
            form = form_and_size >> 24
            header_bytes = form_and_size & 0xFFFFFF
            if size_bytes > MAX_FRAME_BYTES or form > _BINARY or header_bytes > min(size_bytes - 4, MAX_HEADER_BYTES):
                raise ProtocolError(
                    f"a frame starts with {data[start:end]!r}, so it is not RocketMQ's protocol, or is over the limit "
                    f"of {MAX_FRAME_BYTES:,} bytes ({MAX_HEADER_BYTES:,} in its header). TLS needs --credentials."
                )
            body_start = end + header_bytes
            end = start + 4 + size_bytes
            if end > len(data):
                self._on_partial(size_bytes)
                break
            read = _binary_request if form else _json_request
            try:
                self.frames.append(read(data[body_start - header_bytes : body_start], data[body_start:end]))
            except (ValueError, RecursionError, struct.error) as error:
                raise ProtocolError(f"a frame's header is malformed: {error!s:.100}") from None
            start = end
        if start < len(data):
            self._pieces = [data[start:]]
            self.missing_bytes = end - len(data)
        else:
            self._pieces = []
            self.missing_bytes = 0


def _json_request(header: bytes, body: bytes) -> Request:
    text = header.decode()
    if type(head := _read_json(text)) is not dict:
        raise ValueError("it is not an object")
    code = head.get("code")
    opaque = head.get("opaque", 0)
    flags = head.get("flag", 0)
    fields = head.get("extFields") or {}
    if not (type(code) is type(opaque) is type(flags) is int and type(fields) is dict and -(2**31) <= opaque < 2**31):
        raise ValueError("a field has the wrong type")
    try:
        "".join(fields.values()).encode()
    except (TypeError, UnicodeEncodeError):
        fields = {name: _as_text(value) for name, value in fields.items() if value is not None}
    return Request(code, opaque, flags, False, fields, body, len(header), head.get("language"))


def _as_text(value: Any) -> str:
    return _valid(value) if type(value) is str else to_json(value)


def _binary_request(header: bytes, body: bytes) -> Request:
    code, language, _, opaque, flags, remark_bytes = _FIXED.unpack_from(header)
    start = _FIXED.size + remark_bytes + _INT.size
    if start + _INT.unpack_from(header, start - _INT.size)[0] != len(header):
        raise ValueError("its lengths do not add up")
    fields = {}
    while start < len(header):
        name_end = start + 2 + _SHORT.unpack_from(header, start)[0]
        end = name_end + 4 + _INT.unpack_from(header, name_end)[0]
        fields[header[start + 2 : name_end].decode()] = header[name_end + 4 : end].decode()
        start = end
    if start != len(header):
        raise ValueError("a field is cut off")
    return Request(code, opaque, flags, True, fields, body, len(header), _LANGUAGES.get(language))


def pack_frame(
    code: int, opaque: int, flags: int, binary: bool, fields: Mapping[str, object], body: bytes = b"", remark: str = ""
) -> bytes:
    if binary:
        pairs = [(name.encode(), str(value).encode()) for name, value in fields.items()]
        packed = b"".join([_SHORT.pack(len(name)) + name + _INT.pack(len(value)) + value for name, value in pairs])
        note = remark.encode(errors="replace")
        header = _FIXED.pack(code, _OTHER_LANGUAGE, _VERSION, opaque, flags, len(note))
        header += note + _INT.pack(len(packed)) + packed
    else:
        texts = to_json({name: str(value) for name, value in fields.items()})
        note = f',"remark":{to_json(remark)}'.encode() if remark else b""
        header = f'{_JSON_START % (code, opaque, flags)},"extFields":{texts}'.encode() + note + b"}"
    return _LENGTHS.pack(4 + len(header) + len(body), binary << 24 | len(header)) + header + body


def pack_receipt(opaque: int, binary: bool, ids: str, queue: int, offset: int) -> bytes:
    """`pack_frame` for the answer to a send, which is the commonest."""
    if binary:
        return pack_frame(0, opaque, RESPONSE, True, {"msgId": ids, "queueId": queue, "queueOffset": offset})
    header = (_JSON_RECEIPT % (0, opaque, RESPONSE, ids, queue, offset)).encode()
    return _LENGTHS.pack(4 + len(header), len(header)) + header
