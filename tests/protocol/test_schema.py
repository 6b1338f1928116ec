"""A declaration can gain a field, and its bounds are enforced."""

from typing import NamedTuple

import pytest

from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.schema import Struct, UInt16, from_plain, tag_of, to_plain


class OldReport(NamedTuple):
    name: str


class NewReport(NamedTuple):
    name: str
    count: int = 0


class Old(Struct, tag=7):
    queue: UInt16
    key: bytes
    reports: tuple[OldReport, ...] | None


class New(Struct, tag=7):
    queue: UInt16
    key: bytes
    reports: tuple[NewReport, ...] | None
    added: str = "default"


def over_the_wire(value, declaration):
    return from_plain(decode(encode(to_plain(value))), declaration)


def test_a_declared_value_is_an_array_of_its_tag_and_fields():
    assert decode(encode(to_plain(Old(1, b"k", None)))) == (tag_of(Old), 1, b"k", None)


def test_an_older_reader_ignores_new_fields_and_a_newer_one_fills_them_in():
    assert over_the_wire(New(1, b"k", (NewReport("a", 5),), "x"), Old) == Old(1, b"k", (OldReport("a"),))
    assert over_the_wire(Old(1, b"k", (OldReport("a"),)), New) == New(1, b"k", (NewReport("a", 0),), "default")


@pytest.mark.parametrize(
    "plain", [(7, 2**16, b"", None), (7, -1, b"", None), (7, True, b"", None), (7, 1, "text", None), (7, 1), (8,), 7]
)
def test_a_value_outside_its_declaration_is_refused(plain):
    with pytest.raises(ProtocolError, match="Old is malformed"):
        from_plain(plain, Old)
