import java.util.Arrays;
import java.util.List;
import org.apache.rocketmq.client.consumer.store.ReadOffsetType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** The Java halves of the tests in test_native.py. */
@SuppressWarnings("deprecation")
class Native {
    private static final int NO_MEMBERS = 206;

    static void send(Scene scene) throws Exception {
        scene.createTopic(1);
        scene.send(labelled(scene, "订单"));
        scene.send(labelled(scene, "squeeze me ".repeat(1000)));
        scene.producer().send(List.of(labelled(scene, "in a batch"), scene.message("bare")));
    }

    static void receive(Scene scene) throws Exception {
        Inbox inbox = scene.consume();
        List<String> labelled = List.of("订单", "squeeze me ".repeat(1000), "in a batch", "delayed");
        inbox.take(labelled.size() + 1);
        for (String body : labelled) {
            MessageExt got = inbox.get(body);
            Check.equal(
                    "the attributes",
                    List.of("paid", "o-1 顾客-7", "eu", "a = \"b\"\n"),
                    Arrays.asList(
                            got.getTags(), got.getKeys(), got.getUserProperty("region"), got.getUserProperty("注")));
        }
        Check.equal(
                "the attributes of a bare message",
                Arrays.asList(null, null, null),
                Arrays.asList(
                        inbox.get("bare").getTags(),
                        inbox.get("bare").getKeys(),
                        inbox.get("bare").getUserProperty("region")));
        Check.equal(
                "the different ids",
                5L,
                inbox.messages.stream().map(MessageExt::getMsgId).distinct().count());
    }

    /** The client has -1 for "no offset", on which a consumer skips to the end, and -2 for "ask again". */
    static void readRefusedOffset(Scene scene) throws Exception {
        var consumer = scene.pullConsumer(scene.name);
        MessageQueue queue = consumer.fetchSubscribeMessageQueues(scene.name).iterator().next();
        Check.equal("the offset", -2L, consumer.getOffsetStore().readOffset(queue, ReadOffsetType.READ_FROM_STORE));
    }

    /** A push consumer only logs a refusal, so a single pull shows it. */
    static void joinNativeGroup(Scene scene) throws Exception {
        var queue = new MessageQueue(scene.name, scene.route(scene.name).broker(), 0);
        Inbox inbox = scene.consume();
        String error =
                Check.fails("a pull", () -> scene.pullConsumer(scene.name).pull(queue, "*", 0, 1));
        Check.that(
                error.contains(scene.name) && error.contains("RocketMQ's consumers"),
                "the error names the group and the cause: " + error);
        scene.meet("refused");
        Check.equal("what the push consumer got", List.of(), inbox.messages);
    }

    static void holdGroup(Scene scene) throws Exception {
        scene.createTopic(1);
        var consumer = scene.pushConsumer(scene.name);
        scene.consume(consumer).expect(scene.send(List.of("for Java")));
        scene.meet("joined");
        consumer.shutdown();
        Check.becomes("the stored offset", 1L, () -> scene.storedOffsets(scene.name));
        // Each broker that it was connected to tells the leader in its own time.
        Check.eventually(() -> Check.refused(
                "a list of members", () -> scene.admin().examineConsumerConnectionInfo(scene.name), NO_MEMBERS));
    }

    static void repeat(Scene scene) throws Exception {
        scene.createTopic(2);
        Message message = scene.message("first");
        String offsetId = scene.send(message).getOffsetMsgId().substring(16); // the rest names a gateway
        Check.equal("the repeat's id", offsetId, scene.send(message).getOffsetMsgId().substring(16));
        message.setBody(scene.message("second").getBody());
        scene.send(message);
        var batch = List.of(scene.message("batch 1"), scene.message("batch 2"));
        scene.producer().send(batch);
        scene.producer().send(batch);
        var consumer = scene.pushConsumer(scene.name);
        Inbox inbox = scene.consume(consumer);
        inbox.expect("first", "second", "batch 1", "batch 2");

        MessageExt first = inbox.get("first");
        consumer.sendMessageBack(first, 1, first.getBrokerName());
        consumer.sendMessageBack(first, 1, first.getBrokerName());
        // When a send-back fails, the client sends the message to the retry topic by itself.
        consumer.sendMessageBack(first, 1, "no such broker");
        consumer.sendMessageBack(inbox.get("second"), 1, "no such broker");
        inbox.expect("first", "second", "batch 1", "batch 2", "first", "second");
    }

    static void showMaster(Scene scene) throws Exception {
        scene.meet(scene.master());
    }

    private static Message labelled(Scene scene, String body) {
        Message message = scene.message(body);
        message.setTags("paid");
        message.setKeys(List.of("o-1", "顾客-7"));
        message.putUserProperty("region", "eu");
        message.putUserProperty("注", "a = \"b\"\n");
        return message;
    }
}
