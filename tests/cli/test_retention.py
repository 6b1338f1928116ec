"""A topic's retention on the command line."""


def test_a_topics_retention_is_set_changed_and_shown(mq):
    mq.run("topic", "create", "kept", "--retention", "Forever", "--retention-size", "10GiB")
    assert b"forever" in mq.run("topic", "show", "kept")[0]
    mq.run("topic", "update", "kept", "--retention", "30d")
    (group,) = mq.json("topic", "show", "kept")["broker_groups"]
    assert (group["usage"]["retention_ms"], group["usage"]["retention_bytes"]) == (30 * 86_400_000, 10 * 2**30)
    assert "forever or default" in mq.fail("topic", "update", "kept", "--retention", "ever", status=2)
