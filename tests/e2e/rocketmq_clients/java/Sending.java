import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;

class Sending {
    private static final int MESSAGE_ILLEGAL = 13;

    static void sync(Scene scene) throws Exception {
        scene.createTopic(1);
        Message sent = scene.message("订单 1");
        sent.setTags("paid");
        sent.setKeys(List.of("o-1", "顾客-7"));
        sent.setFlag(42);
        sent.putUserProperty("note", "a \"quoted\" = ünïcode\nvalue");
        long beforeMs = System.currentTimeMillis();
        SendResult result = scene.send(sent);
        long afterMs = System.currentTimeMillis();
        Check.equal("the first offset", 0L, result.getQueueOffset());
        Check.equal("the second offset", 1L, scene.send(scene.message("bare")).getQueueOffset());

        Inbox inbox = scene.consume();
        inbox.expect("订单 1", "bare");
        MessageExt got = inbox.get("订单 1");
        Check.equal("the topic", scene.name, got.getTopic());
        Check.equal("the tag", "paid", got.getTags());
        Check.equal("the keys", "o-1 顾客-7", got.getKeys());
        Check.equal("the flag", 42, got.getFlag());
        Check.equal("the property", sent.getUserProperty("note"), got.getUserProperty("note"));
        Check.equal("the id", result.getMsgId(), got.getMsgId());
        Check.equal("the offset id", result.getOffsetMsgId(), ((MessageClientExt) got).getOffsetMsgId());
        Check.equal("the offset", 0L, got.getQueueOffset());
        Check.equal("the retries", 0, got.getReconsumeTimes());
        for (long timeMs : new long[] {got.getBornTimestamp(), got.getStoreTimestamp()}) {
            Check.that(beforeMs - 1000 <= timeMs && timeMs <= afterMs + 1000, timeMs + " is the time of the send");
        }
        Check.equal("a missing tag", null, inbox.get("bare").getTags());
        Check.equal("missing keys", null, inbox.get("bare").getKeys());
    }

    static void async(Scene scene) throws Exception {
        scene.createTopic(4);
        var bodies = Scene.numbered("m", 100);
        var results = new ArrayList<CompletableFuture<SendResult>>();
        for (String body : bodies) {
            var result = new CompletableFuture<SendResult>();
            results.add(result);
            scene.producer().send(scene.message(body), new SendCallback() {
                @Override
                public void onSuccess(SendResult sent) {
                    result.complete(sent);
                }

                @Override
                public void onException(Throwable error) {
                    result.completeExceptionally(error);
                }
            });
        }
        Inbox inbox = scene.consume();
        inbox.expect(bodies);
        for (int i = 0; i < bodies.size(); i++) {
            SendResult result = results.get(i).get(Check.PATIENCE_MS, TimeUnit.MILLISECONDS);
            MessageExt got = inbox.get(bodies.get(i));
            Check.equal("the status", SendStatus.SEND_OK, result.getSendStatus());
            Check.equal("the queue", result.getMessageQueue().getQueueId(), got.getQueueId());
            Check.equal("the offset", result.getQueueOffset(), got.getQueueOffset());
        }
    }

    static void oneWay(Scene scene) throws Exception {
        scene.createTopic(2);
        var bodies = Scene.numbered("m", 20);
        for (String body : bodies) scene.producer().sendOneway(scene.message(body));
        scene.consume().expect(bodies);
    }

    static void batch(Scene scene) throws Exception {
        scene.createTopic(1);
        scene.send(List.of("before"));
        var bodies = Scene.numbered("m", 10);
        var batch = bodies.stream().map(scene::message).toList();
        for (Message message : batch) {
            message.setTags("tag-" + Inbox.text(message));
            message.setKeys("key-" + Inbox.text(message));
            message.putUserProperty("own", Inbox.text(message));
        }
        SendResult result = scene.producer().send(batch);
        Check.equal("the batch's offset", 1L, result.getQueueOffset());
        String[] ids = result.getMsgId().split(","),
                offsetIds = result.getOffsetMsgId().split(",");
        Check.equal("the different offset ids", 10, new HashSet<>(List.of(offsetIds)).size());

        Inbox inbox = scene.consume();
        inbox.take(11);
        for (int i = 0; i < bodies.size(); i++) {
            String body = bodies.get(i);
            MessageExt got = inbox.get(body);
            Check.equal("the offset", i + 1L, got.getQueueOffset());
            Check.equal("the id", ids[i], got.getMsgId());
            Check.equal(
                    "the attributes",
                    List.of("tag-" + body, "key-" + body, body),
                    Arrays.asList(got.getTags(), got.getKeys(), got.getUserProperty("own")));
        }
    }

    static void selector(Scene scene) throws Exception {
        scene.createTopic(4);
        for (int order = 0; order < 12; order++) {
            var result = scene.producer().send(scene.message("" + order), new SelectMessageQueueByHash(), order);
            Check.equal("the queue", order % 4, result.getMessageQueue().getQueueId());
            Check.equal("the offset", order / 4L, result.getQueueOffset());
        }
        for (MessageExt got : scene.consume().take(12)) {
            Check.equal("the queue", Integer.parseInt(Inbox.text(got)) % 4, got.getQueueId());
        }
    }

    /** The client compresses a body of 4 KiB or more. */
    static void compressed(Scene scene) throws Exception {
        scene.createTopic(1);
        byte[] noise = new byte[300_000];
        new Random(1).nextBytes(noise);
        List<byte[]> bodies = List.of("squeeze me ".repeat(20_000).getBytes(), noise);
        for (byte[] body : bodies) scene.send(new Message(scene.name, body));
        for (MessageExt got : scene.consume().take(2)) {
            Check.that(Arrays.equals(bodies.get((int) got.getQueueOffset()), got.getBody()), "the body is intact");
        }
    }

    static void tooLarge(Scene scene) throws Exception {
        scene.createTopic(1);
        scene.producer().setMaxMessageSize(8 << 20);
        scene.producer().setCompressMsgBodyOverHowmuch(8 << 20);
        var message = new Message(scene.name, new byte[(4 << 20) + 1]);
        Check.refused("a body over 4 MiB", () -> scene.send(message), MESSAGE_ILLEGAL);
        Check.equal("the next offset", 0L, scene.send(scene.message("small")).getQueueOffset());
    }

    /** The brokers' first two levels are 1 s and 3 s. */
    static void delayLevels(Scene scene) throws Exception {
        scene.createTopic(1);
        Inbox inbox = scene.consume();
        long startMs = System.currentTimeMillis();
        String id = null;
        for (int level = 2; level >= 0; level--) {
            Message message = scene.message("level " + level);
            message.setDelayTimeLevel(level);
            message.setTags("late");
            message.setKeys("k");
            String sentId = scene.send(message).getMsgId();
            if (level == 2) id = sentId;
        }
        inbox.expect("level 0", "level 1", "level 2");
        Check.that(inbox.firstSeenMs("level 1") >= startMs + 1000, "level 1 waited 1 s");
        Check.that(inbox.firstSeenMs("level 2") >= startMs + 3000, "level 2 waited 3 s");
        MessageExt got = inbox.get("level 2");
        Check.equal(
                "what it keeps",
                List.of(scene.name, id, "late", "k"),
                Arrays.asList(got.getTopic(), got.getMsgId(), got.getTags(), got.getKeys()));
    }
}
