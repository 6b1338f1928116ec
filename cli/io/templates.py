"""Making a message of each line of input, as `produce`'s options say."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import MAX_BODY_BYTES, MIB, encode_text

# JSON may spell each byte of a body with six.
_MAX_JSONL_BYTES = 6 * MAX_BODY_BYTES + MIB
_ATTRIBUTES = {"tag": str, "keys": list, "shard_key": str, "properties": dict}
_JSON_NAMES = {str: "a string", list: "a list of strings", dict: "an object of strings"}

# A number is kept as it was written, since 1.10 and 1.1 are different keys. It is kept as bytes, unlike a string.
_decode_json = json.JSONDecoder(parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode).decode


class _DedupKeys:
    """Makes each line's deduplication key: a hash of the given key, the options, and the input up to that line.

    So a line counts as a repeat only if all before it is the same too. Due times are left out, since a script that is
    run again may work them out afresh.
    """

    def __init__(self, key: str, shared: Mapping[str, Any], fields: Mapping[str, str], jsonl: bool) -> None:
        attributes = {name: shared.get(name) for name in _ATTRIBUTES}
        options = json.dumps([key, attributes, fields, jsonl], sort_keys=True)
        self._hash = hashlib.blake2b(options.encode(), digest_size=16)

    def next_key(self, line: bytes) -> str:
        self._hash.update(len(line).to_bytes(8))
        self._hash.update(line)
        return self._hash.hexdigest()


class Template:
    """Turns each line into the arguments of a `put`.

    `shared` has the arguments for every message. `fields` maps an argument to the JSON field that gives it.
    """

    def __init__(self, shared: dict[str, Any], fields: Mapping[str, str], dedup_key: str | None, jsonl: bool) -> None:
        self.shared = shared
        self.reads_json = jsonl or bool(fields)
        self.deduplicates = dedup_key is not None
        self.limit_bytes = _MAX_JSONL_BYTES if jsonl else MAX_BODY_BYTES
        self.unseen_fields = set(fields.values())
        self._fields = tuple(fields.items())
        self._dedup_keys = None if dedup_key is None else _DedupKeys(dedup_key, shared, fields, jsonl)
        self._jsonl = jsonl

    def fill(self, line: bytes) -> tuple[bytes, dict[str, Any]]:
        """Return the body and the other arguments of the next message."""
        body = line
        arguments = self.shared.copy()
        if self.reads_json:
            record = self._parse(line)
            if self._jsonl:
                body = _body_of(record)
                _take_attributes(record, arguments)
            if self._fields:
                self._take_fields(record, arguments)
        if self._dedup_keys is not None:
            arguments["dedup_key"] = self._dedup_keys.next_key(line)
        return body, arguments

    def _take_fields(self, record: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Add what the --*-field options pick from the line."""
        for name, field in self._fields:
            if (value := record.get(field)) is None:
                continue
            self.unseen_fields.discard(field)
            if name == "keys":
                values = value if type(value) is list else (value,)
                _merge(arguments, name, [_text_of(field, one) for one in values if one is not None])
            else:
                arguments[name] = value if type(value) is str else _text_of(field, value)

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            record = _decode_json(line.decode())
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"byte {error.start + 1} is not UTF-8. Convert the input to UTF-8.") from None
        except json.JSONDecodeError as error:
            problem = f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        except RecursionError:
            problem = "its JSON is nested too deeply"
        else:
            if type(record) is dict:
                return record
            problem = "it is not a JSON object"
        needs = "--format jsonl needs" if self._jsonl else "The --*-field options need"
        raise InvalidRequest(f"{problem}. {needs} one whole JSON object on each line.")


def _take_attributes(record: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Add the attributes of a message that `consume --format jsonl` has printed."""
    for name, kind in _ATTRIBUTES.items():
        if (value := record.get(name)) is None:
            continue
        if type(value) is not kind or (value and _holds_a_number(value)):
            raise InvalidRequest(f'"{name}" must be {_JSON_NAMES[kind]}, or null.')
        if value or kind is str:
            _merge(arguments, name, value)


def _merge(arguments: dict[str, Any], name: str, value: Any) -> None:
    """A line's keys and properties add to those of the options. Its tag and shard key replace them."""
    if name in arguments and name == "keys":
        value = [*arguments[name], *value]
    elif name in arguments and name == "properties":
        value = arguments[name] | value
    arguments[name] = value


def _holds_a_number(value: str | list[Any] | dict[str, Any]) -> bool:
    if isinstance(value, str):
        return False
    return bytes in map(type, value.values() if isinstance(value, dict) else value)


def _text_of(field: str, value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, list | dict):
        raise InvalidRequest(f"the field {field!r} holds a list or an object. Name one with a string or a number.")
    return value if isinstance(value, str) else json.dumps(value)


def _body_of(record: dict[str, Any]) -> bytes:
    text = record.get("body")
    encoded = record.get("body_base64")
    if text is None and encoded is None:
        raise InvalidRequest(
            'the object has no "body" or "body_base64". To send each line as it is, use --format lines.'
        )
    if text is not None and encoded is not None:
        raise InvalidRequest('the object has both "body" and "body_base64". Give one.')
    if isinstance(text, str):
        return encode_text("the body", text)
    if not isinstance(encoded, str):
        raise InvalidRequest("the body must be a JSON string. To send each line as it is, use --format lines.")
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError as error:
        raise InvalidRequest(f'"body_base64" is not base64 ({error}). For text, use "body".') from None
