"""Typed declarations of what crosses the wire or lies on the disk, and their conversion to and from plain CBOR values.

A declared value is stored as an array of its fields in order, after its tag if it has one. So a declaration can gain a
field at its end, if the field has a default: an older reader ignores it, and a newer one fills it in. No field is ever
removed, moved or given another meaning.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, inspect

from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.feature_levels import BASE_FEATURE_LEVEL

T = TypeVar("T")

UInt16 = Annotated[int, Meta(ge=0, lt=2**16)]
UInt32 = Annotated[int, Meta(ge=0, lt=2**32)]
UInt63 = Annotated[int, Meta(ge=0, le=2**63 - 1)]

_PLAIN_TYPES = (bytes,)  # which msgspec would otherwise spell in base64


class Struct(msgspec.Struct, array_like=True, gc=False):
    """The base of every declaration. One that is told from others by a number gives it as `tag=`."""

    feature_level: ClassVar[int] = BASE_FEATURE_LEVEL  # the level that brought it


def tag_of(declaration: type[Struct]) -> int:
    tag = declaration.__struct_config__.tag
    assert isinstance(tag, int), f"{declaration.__name__} has no tag"
    return tag


def to_plain(value: object) -> Any:
    """Return a declared value as arrays and scalars, ready for `codec.encode`."""
    return msgspec.to_builtins(value, builtin_types=_PLAIN_TYPES)


def from_plain(plain: Any, declaration: type[T]) -> T:
    """Check a decoded value against its declaration, bounds included, and return it as that type."""
    try:
        return msgspec.convert(plain, declaration, builtin_types=_PLAIN_TYPES)
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert(_known_part(plain, _type_info(declaration)), declaration, builtin_types=_PLAIN_TYPES)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"a {getattr(declaration, '__name__', 'value')} is malformed: {error!s:.200}") from None


_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def _known_part(plain: Any, kind: inspect.Type) -> Any:
    """Drop the fields that a newer writer has added to named tuples. msgspec does so only for a `Struct`."""
    if not isinstance(plain, tuple | list):
        return plain
    if isinstance(kind, inspect.UnionType):
        arrays = [member for member in kind.types if _holds_named_tuple(member)]
        return _known_part(plain, arrays[0]) if len(arrays) == 1 else plain
    if isinstance(kind, inspect.NamedTupleType | inspect.StructType):
        start = 1 if isinstance(kind, inspect.StructType) and kind.tag is not None else 0
        known = [_known_part(value, field.type) for value, field in zip(plain[start:], kind.fields, strict=False)]
        return [*plain[:start], *known]
    if isinstance(kind, inspect.CollectionType) and _holds_named_tuple(kind.item_type):
        return [_known_part(item, kind.item_type) for item in plain]
    return plain


def _holds_named_tuple(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.UnionType):
        return any(map(_holds_named_tuple, kind.types))
    if isinstance(kind, inspect.StructType):
        return any(_holds_named_tuple(field.type) for field in kind.fields)
    if isinstance(kind, inspect.CollectionType):
        return _holds_named_tuple(kind.item_type)
    return isinstance(kind, inspect.NamedTupleType)
