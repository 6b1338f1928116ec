"""Conversion between a table's declared rows and the plain CBOR values that are stored.

A row is a scalar, a plain tuple, a named tuple or a `Struct`. The last two are stored as an array of their fields, and
can gain a field at the end if it has a default.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, get_args, get_type_hints

from msgspec.structs import astuple

from mqcluster.protocol.schema import Struct, from_plain, to_plain
from mqcluster.storage.canonical import unchanged, without_defaults


class RowCodec(NamedTuple):
    """How one type of row is read and written."""

    read: Callable[[Any], Any]
    write: Callable[[Any], Any]
    canonical: Callable[[Any], Any]  # takes a stored row to the form in which replicas compare it


@cache
def codec_of(row_type: Any) -> RowCodec:
    canonical = without_defaults(row_type)
    if not _has_fields(row_type):
        return RowCodec(unchanged, unchanged, canonical)
    field_types = get_type_hints(row_type)
    is_named_tuple = issubclass(row_type, tuple)
    if any(map(_mentions_fields, field_types.values())):
        return RowCodec(partial(from_plain, declaration=row_type), tuple if is_named_tuple else to_plain, canonical)
    # A flat row is built directly, which is several times faster.
    known = len(row_type._fields if is_named_tuple else row_type.__struct_fields__)
    return RowCodec(lambda plain: row_type(*plain[:known]), tuple if is_named_tuple else astuple, canonical)


def _has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, Struct) or hasattr(kind, "_fields"))


def _mentions_fields(kind: Any) -> bool:
    return _has_fields(kind) or any(map(_mentions_fields, get_args(kind)))


# `build_row(Extent, (a, b, c, d))` is `Extent(a, b, c, d)` in half the time, with no check of the fields. It is for the
# named tuples that are made for every batch that is sent.
build_row = tuple.__new__
