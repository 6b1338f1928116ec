"""The declarations of the requests."""

import pytest

from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.groups import StreamRanges
from mqcluster.protocol.requests.base import OperatorRequest, reply_type
from mqcluster.protocol.requests.catalog import REQUESTS, read_request, read_request_id
from mqcluster.protocol.requests.groups import PurgeDeadLetters
from mqcluster.protocol.requests.members import Acknowledge
from mqcluster.protocol.requests.topics import ShowTopic
from mqcluster.protocol.schema import to_plain


def parse_request(head):
    return read_request_id(head), read_request(head)


def over_the_wire(request, *added):
    return parse_request(decode(encode((7, *to_plain(request), *added))))


@pytest.mark.parametrize("declaration", REQUESTS.values(), ids=lambda declaration: declaration.__name__)
def test_each_request_is_fully_declared(declaration):
    assert declaration.__doc__
    assert reply_type(declaration) is not None
    if issubclass(declaration, OperatorRequest):
        assert "token" in declaration.__struct_fields__


def test_a_request_is_an_array_of_its_tag_and_its_fields():
    assert encode(to_plain(PurgeDeadLetters("billing", None, "t"))) == encode((40, "billing", None, "t"))


def test_a_request_and_a_reply_can_gain_a_field():
    assert over_the_wire(ShowTopic("orders"), "new") == (7, ShowTopic("orders"))
    assert PurgeDeadLetters("billing", None, "t").read_reply((3, "new")).letters == 3


def test_a_field_that_is_packed_into_a_key_is_bounded():
    def acknowledge(subscription_id, stream):
        return Acknowledge(subscription_id, "m", 1, acks=(StreamRanges(stream, 1, (0, 1)),))

    largest = acknowledge(2**32 - 1, 2**16 - 1)
    assert over_the_wire(largest) == (7, largest)
    for too_large in (acknowledge(2**32, 0), acknowledge(1, 2**16)):
        with pytest.raises(ProtocolError, match="Acknowledge is malformed"):
            over_the_wire(too_large)


@pytest.mark.parametrize("head", [(), (1,), ("1", 16, "orders"), (-1, 16, "orders"), (1, 16), (1, 999)])
def test_a_malformed_head_is_refused(head):
    with pytest.raises(ProtocolError):
        parse_request(head)
