"""Addresses, durations, times, delay rules and ids."""

import math
import socket
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqcluster.client.producer.delay_rules import make_rule
from mqcluster.protocol import delays
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, NotFound
from mqcluster.protocol.ids import format_id, parse_id
from mqcluster.protocol.net.address import free_addresses, is_loopback, parse_address, parse_addresses
from mqcluster.protocol.util.durations import format_duration_ms, parse_duration_ms, parse_levels_ms
from mqcluster.protocol.util.times import from_epoch_ms, to_epoch_ms


def test_addresses_have_one_spelling():
    assert parse_addresses(" LocalHost:1, 127.0.0.1:01,,[0:0::1]:2,[::1]:2,My_host-1.test:3\r\n") == (
        "127.0.0.1:1",
        "[::1]:2",
        "my_host-1.test:3",
    )


@pytest.mark.parametrize(
    "text",
    ["", "host", "9400", ":1", "h:", "h:-1", "h:65536", "h:²", "a b:1", "é:1", "::1", "tcp://h:1", "a:1;b:2", "h:1:2"],
)
def test_a_malformed_address_is_refused(text):
    with pytest.raises(InvalidRequest, match="Write HOST:PORT"):
        parse_address(text)


def test_a_free_address_is_given_neither_again_nor_to_a_socket_on_port_zero():
    addresses = {address for _ in range(500) for address in free_addresses(1)}
    assert len(addresses) == 500
    for _ in range(1000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert "{}:{}".format(*other.getsockname()) not in addresses


def test_a_host_and_port_pair_is_refused_as_an_address():
    with pytest.raises(InvalidRequest, match="Write HOST:PORT"):
        parse_addresses([("127.0.0.1", 9400)])


def test_only_loopback_numbers_and_localhost_are_loopback():
    assert all(map(is_loopback, ["127.0.0.1:1", "127.8.8.8:1", "[::1]:1", "localhost:1"]))
    assert not any(map(is_loopback, ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.test:1"]))


def test_durations_are_read():
    assert parse_levels_ms("0 500ms, 90S\t1h30m 2d 1.1s 0.1ms\r\n") == (0, 500, 90_000, 5_400_000, 172_800_000, 1100, 1)


@given(st.integers(0, delays.MAX_DELAY_MS))
def test_a_duration_round_trips(duration_ms):
    assert parse_duration_ms(format_duration_ms(duration_ms)) == duration_ms


@pytest.mark.parametrize("text", ["", "5", "s", "-1s", "1 s", "1w", "1e3s", "infs", "9" * 400 + "s"])
def test_a_malformed_duration_is_refused(text):
    with pytest.raises(InvalidRequest, match="duration"):
        parse_duration_ms(text)


@given(st.datetimes(datetime(1970, 1, 2), datetime(9000, 1, 1), timezones=st.just(timezone(timedelta(hours=5.5)))))
def test_a_time_is_rounded_up_to_the_millisecond(moment):
    assert timedelta(0) <= from_epoch_ms(to_epoch_ms("at", moment)) - moment < timedelta(milliseconds=1)


def test_a_naive_time_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "TEST-2")
        time.tzset()
        epoch_ms = to_epoch_ms("at", datetime(2030, 1, 1, 2))
    time.tzset()
    assert from_epoch_ms(epoch_ms) == datetime(2030, 1, 1, tzinfo=UTC)


@given(st.integers(1, delays.MAX_DELAY_MS))
def test_a_delay_of_whole_milliseconds_is_kept_exactly(delay_ms):
    assert make_rule(timedelta(milliseconds=delay_ms), None, None) == (delays.AFTER, delay_ms)
    assert make_rule(delay_ms / 1000, None, None) == (delays.AFTER, delay_ms)


def test_a_delay_of_zero_is_none_and_a_longer_one_is_never_shortened():
    assert make_rule(0, None, None) is make_rule(None, 0, None) is None
    assert make_rule(0.0011, None, None) == (delays.AFTER, 2)
    for too_long in (delays.MAX_DELAY_MS / 1000 + 0.001, math.inf, 10**400, timedelta.max):
        with pytest.raises(LimitExceeded, match="10 years"):
            make_rule(too_long, None, None)


@given(st.integers(0, 2**63 - 1))
def test_an_id_round_trips_within_its_group_only(position):
    text = format_id("ab" * 16, position)
    assert parse_id("ab" * 16, f" {text.upper()}\r\n") == position
    with pytest.raises(NotFound, match="another broker group"):
        parse_id("cd" * 16, text)
    with pytest.raises(InvalidRequest, match="not a message id"):
        parse_id("ab" * 16, text[:-1])
