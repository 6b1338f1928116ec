"""A row that cannot be sent stays, and holds back only what must come after it."""

import pytest
import sqlalchemy as sa
from outbox.helpers import add, count_rows, execute, only_on, read, read_bodies, relaying, wait_until

import mqcluster


@only_on("sqlite")
@pytest.mark.parametrize("options", [{"queue": -1}, {"queue": "0"}, {"queue": True}, {"broker_group": "a b"}])
def test_a_place_that_no_topic_has_is_refused_before_it_is_written(engine, outbox, options):
    with pytest.raises(mqcluster.InvalidRequest):
        add(engine, outbox, b"", **options)


@pytest.mark.mqcluster(max_body_bytes=1024)
def test_rows_that_are_refused_stay_and_the_rest_of_their_topic_goes_on(engine, outbox, client, caplog):
    add(engine, outbox, b"before")
    add(engine, outbox, b"", queue=999)
    add(engine, outbox, b"", broker_group="absent")
    add(engine, outbox, bytes(2000))
    malformed = [[], {"colour": 1}, {"deliver_at": "noon"}, {"deliver_at": 10**30}, {"tag": 1}, {"queue": [1]}]
    execute(engine, *[outbox.table.insert().values(topic="t", body=b"", options=options) for options in malformed])
    execute(engine, outbox.table.insert().values(topic="a b", body=b"", options={}))
    add(engine, outbox, b"after")
    assert [outbox.relay_once(engine, client) for _ in range(2)] == [2, 0]
    assert sorted(read_bodies(client)) == [b"after", b"before"]
    assert count_rows(engine, outbox.table) == caplog.text.count("is refused") == 10
    assert "row 2 for topic 't' is refused: topic 't' has no queue 999" in caplog.text


@only_on("sqlite")
def test_a_row_that_is_not_json_or_is_larger_than_a_page_holds_up_no_other(engine, outbox, client):
    execute(
        engine,
        "INSERT INTO mqcluster_outbox VALUES (1, 't', zeroblob(17000000), '{}')",
        "INSERT INTO mqcluster_outbox VALUES (2, 't', x'', '{')",
    )
    add(engine, outbox, b"after")
    assert sum(outbox.relay_once(engine, client) for _ in range(2)) == 1
    assert read_bodies(client) == [b"after"]


@only_on("sqlite")
def test_pages_of_refused_rows_hold_up_no_other_and_go_once_they_can(engine, outbox, client, quick_retries, caplog):
    client.admin.create_topic("t", queues=1)
    add(engine, outbox, *[b"late"] * 900, queue=1)
    add(engine, outbox, b"x")
    with relaying(outbox, engine, client):
        wait_until(lambda: count_rows(engine, outbox.table) == 900)
        assert read_bodies(client) == [b"x"]
        assert caplog.text.count("is refused") == 900
        client.admin.update_topic("t", queues=2)
        wait_until(lambda: count_rows(engine, outbox.table) == 0)
    assert len(read(client)) == 901


@pytest.mark.mqcluster(max_body_bytes=1024)
@pytest.mark.parametrize("remedy", ["correct", "delete"])
def test_a_shard_key_waits_in_order_behind_its_refused_row(engine, outbox, client, quick_retries, remedy):
    client.admin.create_topic("t", queues=1)
    behind = [b"%d" % number for number in range(450)]
    add(engine, outbox, bytes(2000), *behind, shard_key="k")
    add(engine, outbox, b"other", shard_key="other")
    with relaying(outbox, engine, client):
        wait_until(lambda: count_rows(engine, outbox.table) == 451)
        assert read_bodies(client) == [b"other"]
        change = outbox.table.update().values(body=b"corrected") if remedy == "correct" else outbox.table.delete()
        execute(engine, change.where(outbox.table.c.id == 1))
        add(engine, outbox, b"last", shard_key="k")
        wait_until(lambda: count_rows(engine, outbox.table) == 0)
    corrected = [b"corrected"] if remedy == "correct" else []
    assert read_bodies(client) == [b"other", *corrected, *behind, b"last"]


@pytest.mark.mqcluster(auto_create_topics=False)
def test_a_missing_topic_does_not_hold_up_one_that_differs_in_case(engine, outbox, client):
    client.admin.create_topic("orders")
    add(engine, outbox, *[b""] * 400, topic="Orders")
    add(engine, outbox, b"x", topic="orders")
    assert [outbox.relay_once(engine, client) for _ in range(2)] == [0, 1]
    with engine.connect() as connection:
        assert set(connection.scalars(sa.select(outbox.table.c.topic))) == {"Orders"}
