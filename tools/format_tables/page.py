"""One generated page: its Markdown, and how a Python type is put into the words of formats.md."""

import enum
import inspect
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from tools.format_tables.comments import comments_by_name

_NOTICE = (
    "`python -m tools.format_tables` makes this page from the declarations, so change those and not the page. "
    "[Formats](formats.md#notation) explains the notation."
)
_SCALARS = {int: "int", float: "float", str: "text", bytes: "bytes", bool: "bool", NoneType: "null"}
_UNSIGNED = {2**16 - 1: "u16", 2**32 - 1: "u32", 2**63 - 1: "u63"}
_LONGEST_DEFAULT_CHARS = 60
_REQUIRED = object()


class Field(NamedTuple):
    """One field of a declaration."""

    name: str
    kind: Any
    default: object  # or `_REQUIRED`


class Page:
    """Collects a page's blocks. Every declaration that a block mentions gets a section on the same page."""

    def __init__(self, title: str, introduction: str) -> None:
        self._blocks = [f"# {title}", introduction, _NOTICE]
        self._headings: dict[type, str] = {}
        self._described: set[type] = set()

    def add(self, text: str) -> None:
        self._blocks.append(text)

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [_row(header), "|" + "---|" * len(header), *map(_row, rows)]
        self.add("\n".join(lines))

    def add_declaration(self, declaration: type) -> None:
        """Add a section with a declaration's docstring, and its fields or values."""
        self._described.add(declaration)
        self.add(f"### {self._heading(declaration)}")
        if docstring := vars(declaration).get("__doc__"):
            self.add(inspect.cleandoc(docstring))
        notes = comments_by_name(declaration)
        if issubclass(declaration, enum.Enum):
            rows = [(_value(member), f"`{member.name}`", notes[member.name]) for member in declaration]
            self.add_table(("Value", "Name", "Note"), rows)
        elif fields := _fields(declaration):
            rows = [
                (f"`{field.name}`", self.type_of(field.kind), _default(field), notes.get(field.name, ""))
                for field in fields
            ]
            self.add_table(("Field", "Type", "Default", "Note"), rows)
        else:
            self.add("It has no fields.")

    def finish(self, heading: str = "Parts") -> str:
        """Describe, under this heading, what has been mentioned and not described. Return the page's text."""
        if self._undescribed():
            self.add(f"## {heading}")
        while waiting := self._undescribed():
            part = waiting[0]
            self.add_declaration(part)
            if issubclass(part, msgspec.Struct) and part.__struct_config__.tag is not None:
                self.add(f"Its tag is {part.__struct_config__.tag}.")
        return "\n\n".join(self._blocks) + "\n"

    def type_of(self, kind: Any) -> str:
        origin = get_origin(kind)
        arguments = get_args(kind)
        if kind is None:
            return "null"
        if kind is Any or kind is object or isinstance(kind, TypeVar):
            return "any"
        if origin is Annotated:
            return _bounded(self.type_of(arguments[0]), arguments[1])
        if origin in (Union, UnionType):
            return " or ".join(map(self._as_one_term, arguments))
        if origin is tuple and Ellipsis not in arguments:
            return f"({', '.join(map(self.type_of, arguments))})"
        if origin in (tuple, list, Sequence):
            return f"array of {self._as_one_term(arguments[0])}"
        if origin in (dict, Mapping):
            return f"map of {self._as_one_term(arguments[0])} to {self._as_one_term(arguments[1])}"
        if origin is not None:  # a generic declaration
            return f"{self.type_of(origin)} of {self._as_one_term(arguments[0])}"
        if kind in _SCALARS:
            return _SCALARS[kind]
        heading = self._heading(kind)
        return f"[{heading}](#{heading.lower().replace(' ', '-')})"

    def _as_one_term(self, kind: Any) -> str:
        """Put braces around a type of several words, so that it is clear what an "or" applies to."""
        text = self.type_of(kind)
        is_fixed_array = get_origin(kind) is tuple and Ellipsis not in get_args(kind)
        return text if is_fixed_array or isinstance(kind, type) or " " not in text else f"{{{text}}}"

    def _heading(self, declaration: type) -> str:
        if declaration not in self._headings:
            heading = declaration.__name__.lstrip("_")
            if heading in self._headings.values():
                heading += f" in {declaration.__module__.rpartition('.')[2]}"
            self._headings[declaration] = heading
        return self._headings[declaration]

    def _undescribed(self) -> list[type]:
        return [declaration for declaration in self._headings if declaration not in self._described]


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _fields(declaration: Any) -> list[Field]:
    kinds = get_type_hints(declaration, include_extras=True)
    if not issubclass(declaration, msgspec.Struct):
        defaults = declaration._field_defaults
        return [Field(name, kinds[name], defaults.get(name, _REQUIRED)) for name in declaration._fields]
    return [
        Field(field.name, kinds[field.name], _REQUIRED if field.required else field.default)
        for field in msgspec.structs.fields(declaration)
    ]


def _default(field: Field) -> str:
    if field.default is _REQUIRED:
        return ""
    text = _value(field.default)
    return text if len(text) <= _LONGEST_DEFAULT_CHARS else "a [constant](format-constants.md)"


def _value(value: object) -> str:
    return f"`{as_json(value)}`"


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _bounded(base: str, bounds: msgspec.Meta) -> str:
    if bounds.max_length is not None:
        return f"{base}, of length {bounds.min_length or 0:,} to {bounds.max_length:,}"
    least = bounds.ge if bounds.gt is None else bounds.gt + 1
    most = bounds.le if bounds.lt is None else bounds.lt - 1
    if base == "int" and least == 0 and most in _UNSIGNED:
        return _UNSIGNED[most]
    if most is None:
        return base if least is None else f"{base} from {least:,.0f}"
    return f"{base} from {least:,.0f} to {most:,.0f}"
