"""`mqcluster schedule`, for recurring and waiting messages."""


def test_a_schedule_is_added_listed_and_removed(mq, topic):
    assert "next at" in mq.run("schedule", "add", "tick", topic, "hello", "--every", "100ms", "--tag", "x")[1]
    assert mq.run("consume", topic, "--count", 2)[0] == b"hello\nhello\n"
    added = mq.json("schedule", "add", "tick", topic, "é", "--cron", "0 3 * * *", "--tz", "Europe/Berlin")
    assert (added["body"], added["every"], added["tag"]) == ("é", None, None)
    assert "0 3 * * * (Europe/Berlin)" in mq.run("schedule", "list")[0].decode()
    mq.run("schedule", "remove", "tick")
    assert "either --cron or --every" in mq.fail("schedule", "add", "tick", topic, "", status=2)


def test_the_messages_that_wait_are_listed(mq, topic):
    mq.run("produce", topic, "first", "second", "--delay", "1h")
    assert mq.json("schedule", "waiting", topic, "--limit", 1)["body"] == "first"
