"""RocketMQ's Java client and the native one, on the same topics and groups. java/Native.java has the other halves."""

import pytest
from e2e.rocketmq_clients.programs import VERSIONS
from e2e.rocketmq_clients.targets import REAL
from support import PATIENCE_S

import mqcluster

pytestmark = pytest.mark.skipif(REAL, reason="the native client needs mqcluster")

LABELS = {"tag": "paid", "keys": ["o-1", "顾客-7"], "properties": {"region": "eu", "注": 'a = "b"\n'}}
# The Java client compresses the second.
BODIES = ["订单", "squeeze me " * 1000, "in a batch"]


@pytest.fixture(params=VERSIONS)
def jvm(request, jvm_of):
    return jvm_of(request.param)


def test_the_native_client_reads_what_java_sent(jvm, native):
    run = jvm.start("Native.send")
    run.expect_pass()
    with native.subscribe(run.name, idle=0) as messages:
        found = [(each.body.decode(), each.tag, list(each.keys), dict(each.properties)) for each in messages]
    assert found == [*((body, *LABELS.values()) for body in BODIES), ("bare", None, [], {})]


def test_java_reads_what_the_native_client_sent(jvm, native):
    topic = jvm.name_of("Native.receive")
    native.send(topic, BODIES[0], **LABELS)
    native.send(topic, BODIES[1], **LABELS)
    native.send_batch(topic, [mqcluster.Outgoing(BODIES[2], **LABELS), "bare"])
    native.send(topic, "delayed", delay=0.1, **LABELS)
    jvm.start("Native.receive").expect_pass()


def test_java_cannot_join_a_group_with_a_native_member(jvm, native):
    name = jvm.name_of("Native.joinNativeGroup")
    native.admin.create_topic(name, 1)
    native.send(name, "first")
    with native.subscribe(name, group=name, idle=PATIENCE_S) as messages:
        assert next(messages).body == b"first"
        run = jvm.start("Native.joinNativeGroup")
        run.meet()
        native.send(name, "second")
        assert next(messages).body == b"second"
        run.go_on()
        run.expect_pass()


def test_java_does_not_take_a_refusal_for_a_group_without_an_offset(jvm, native):
    name = jvm.name_of("Native.readRefusedOffset")
    native.admin.create_topic(name, 1)
    native.send(name, "first")
    with native.subscribe(name, group=name, idle=PATIENCE_S) as messages:
        next(messages)
        jvm.start("Native.readRefusedOffset").expect_pass()


def test_a_native_member_can_join_a_group_only_after_java_has_left(jvm, native):
    run = jvm.start("Native.holdGroup")
    run.meet()
    with (
        pytest.raises(mqcluster.Conflict, match="RocketMQ"),
        native.subscribe(run.name, group=run.name, idle=1) as messages,
    ):
        list(messages)
    run.go_on()
    run.expect_pass()
    native.send(run.name, "for Python")
    with native.subscribe(run.name, group=run.name, idle=PATIENCE_S) as messages:
        assert next(messages).body == b"for Python"


def test_what_java_sends_or_sends_back_twice_is_stored_once(jvm, native):
    run = jvm.start("Native.repeat")
    run.expect_pass()
    assert [native.admin.topic(topic).messages for topic in (run.name, f"%RETRY%{run.name}")] == [4, 2]


def test_broker_0_is_the_leader(jvm, native, target):
    before = native.admin.status()[0].leader
    run = jvm.start("Native.showMaster")
    master = run.meet()
    run.go_on()
    assert master in {target.group.gateways[leader] for leader in (before, native.admin.status()[0].leader)}
