"""One form for all the ways in which versions of mqcluster may store the same row.

A declaration can gain a field at its end, with a default. An older version leaves that field out, and a newer one
writes the default. So the canonical form has no field at an end that equals its default, at any depth.
"""

from collections.abc import Callable
from functools import cache, partial
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields

from mqcluster.protocol.codec import encode
from mqcluster.protocol.schema import to_plain

Convert = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


@cache
def without_defaults(kind: Any) -> Convert:
    """Return the function that takes a plain value of a type to its canonical form."""
    arguments = get_args(kind)
    if isinstance(kind, type) and (issubclass(kind, Struct) or hasattr(kind, "_fields")):
        return _for_declaration(kind)
    if get_origin(kind) in (Union, UnionType):
        converters = (convert for convert in map(without_defaults, arguments) if convert is not unchanged)
        return next(converters, unchanged)
    if get_origin(kind) is tuple and Ellipsis not in arguments:
        return _for_fields(list(arguments), {})
    if arguments and (convert_item := without_defaults(arguments[0])) is not unchanged:
        return partial(_convert_items, convert_item)
    return unchanged


def _for_declaration(kind: Any) -> Convert:
    if issubclass(kind, Struct):
        names = kind.__struct_fields__
        defaults = {
            field.name: field.default if field.default_factory is NODEFAULT else field.default_factory()
            for field in fields(kind)
            if not field.required
        }
    else:
        names = kind._fields
        defaults = kind._field_defaults
    types = get_type_hints(kind)
    encoded_defaults = {names.index(name): encode(to_plain(default)) for name, default in defaults.items()}
    return _for_fields([types[name] for name in names], encoded_defaults)


def _for_fields(types: list[Any], encoded_defaults: dict[int, bytes]) -> Convert:
    nested = {place: convert for place, convert in enumerate(map(without_defaults, types)) if convert is not unchanged}
    return partial(_convert_fields, nested, encoded_defaults) if nested or encoded_defaults else unchanged


def _convert_fields(nested: dict[int, Convert], encoded_defaults: dict[int, bytes], plain: Any) -> Any:
    if not isinstance(plain, tuple | list):  # another member of a union
        return plain
    values = list(plain)
    while (last := len(values) - 1) in encoded_defaults and encode(values[last]) == encoded_defaults[last]:
        values.pop()
    for place, convert in nested.items():
        if place < len(values):
            values[place] = convert(values[place])
    return values


def _convert_items(convert_item: Convert, plain: Any) -> Any:
    return list(map(convert_item, plain)) if isinstance(plain, tuple | list) else plain
