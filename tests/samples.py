"""A well-formed instance of any request, made from its declaration."""

from msgspec import inspect

from mqcluster.protocol.schema import from_plain, tag_of


def sample_fields(declaration, text):
    """Return a request's fields as they cross the wire. Each text is `text`, and all else is as small as it may be."""
    return [_sample(field.type, text) for field in inspect.type_info(declaration).fields]


def sample_request(declaration, text):
    return from_plain((tag_of(declaration), *sample_fields(declaration, text)), declaration)


def _sample(kind, text):
    match kind:
        case inspect.UnionType():
            return _sample(kind.types[0], text)
        case inspect.StrType():
            return text
        case inspect.IntType():
            return max(kind.ge or 0, 0) if kind.gt is None else kind.gt + 1
        case inspect.NamedTupleType() | inspect.StructType():
            return tuple(_sample(field.type, text) for field in kind.fields)
        case inspect.TupleType():
            return tuple(_sample(item, text) for item in kind.item_types)
    return {inspect.BoolType: False, inspect.FloatType: 0.0, inspect.BytesType: b"", inspect.VarTupleType: ()}[
        type(kind)
    ]
