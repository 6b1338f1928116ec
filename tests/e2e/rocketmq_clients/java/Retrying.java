import java.util.Arrays;
import java.util.List;
import java.util.function.Predicate;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Send-back, and the retry and dead-letter topics. */
@SuppressWarnings("deprecation")
class Retrying {
    static void retry(Scene scene) throws Exception {
        scene.createTopic(1);
        String id = sendPoison(scene);
        Inbox bystander = scene.consume(scene.pushConsumer(scene.name + "-other"));
        var consumer = scene.pushConsumer(scene.name);
        Inbox inbox = failing(scene, consumer, 0, message -> message.getReconsumeTimes() < 2);
        expectAttempts(consumer, inbox, List.of(0, 1, 2));
        for (MessageExt attempt : attempts(inbox)) {
            Check.equal("the topic", scene.name, attempt.getTopic());
            expectIntact(id, attempt);
        }
        Check.that(
                attempts(inbox).get(1).getStoreTimestamp() >= inbox.firstSeenMs("poison") + 900,
                "the retry waited 1 s");
        inbox.expect("poison", "poison", "poison", "fine");
        bystander.expect("poison", "fine");
    }

    static void deadLetterAfterLastRetry(Scene scene) throws Exception {
        scene.createTopic(1);
        String id = sendPoison(scene);
        var consumer = scene.pushConsumer(scene.name);
        consumer.setMaxReconsumeTimes(1);
        Inbox inbox = failing(scene, consumer, 1, message -> true);
        expectAttempts(consumer, inbox, List.of(0, 1));
        expectDeadLetter(scene, id);
        inbox.expect("poison", "poison", "fine");
    }

    static void deadLetterAtOnce(Scene scene) throws Exception {
        scene.createTopic(1);
        String id = sendPoison(scene);
        Inbox inbox = failing(scene, scene.pushConsumer(scene.name), -1, message -> true);
        expectDeadLetter(scene, id);
        inbox.expect("poison", "fine");
    }

    /** An orderly consumer retries in place. When it gives up, it sends the message to the retry topic itself. */
    static void orderlyDeadLetter(Scene scene) throws Exception {
        scene.createTopic(1);
        sendPoison(scene);
        var inbox = new Inbox();
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, "*");
        consumer.setMaxReconsumeTimes(1);
        consumer.setSuspendCurrentQueueTimeMillis(100);
        consumer.registerMessageListener((MessageListenerOrderly) (batch, context) -> {
            inbox.consumeMessage(batch, null);
            return isPoison(batch.get(0))
                    ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT
                    : ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
        Check.equal("the dead letters", List.of("poison"), Inbox.texts(deadLetters(scene)));
        Check.becomes("the attempts", List.of("poison", "poison", "fine"), () -> Inbox.texts(inbox.messages));
    }

    private static String sendPoison(Scene scene) throws Exception {
        Message message = scene.message("poison");
        message.setTags("paid");
        message.setKeys("o-1");
        message.putUserProperty("region", "eu");
        String id = scene.send(message).getMsgId();
        scene.send(List.of("fine"));
        return id;
    }

    private static boolean isPoison(MessageExt message) {
        return Inbox.text(message).equals("poison");
    }

    private static List<MessageExt> attempts(Inbox inbox) {
        return inbox.messages.stream().filter(Retrying::isPoison).toList();
    }

    /** Level 0 leaves the delay to the broker, and -1 asks for no retry. */
    private static Inbox failing(Scene scene, DefaultMQPushConsumer consumer, int level, Predicate<MessageExt> fails)
            throws Exception {
        var inbox = new Inbox();
        consumer.subscribe(scene.name, "*");
        consumer.setPollNameServerInterval(500);
        consumer.registerMessageListener((MessageListenerConcurrently) (batch, context) -> {
            context.setDelayLevelWhenNextConsume(level);
            var success = inbox.consumeMessage(batch, context);
            return isPoison(batch.get(0)) && fails.test(batch.get(0))
                    ? ConsumeConcurrentlyStatus.RECONSUME_LATER
                    : success;
        });
        consumer.start();
        return inbox;
    }

    private static void expectAttempts(DefaultMQPushConsumer consumer, Inbox inbox, List<Integer> counts)
            throws Exception {
        Check.becomes("the retry counts", counts, () -> {
            consumer.resume(); // it balances now, and so finds a new retry topic without waiting 20 s
            return attempts(inbox).stream().map(MessageExt::getReconsumeTimes).toList();
        });
    }

    private static void expectIntact(String id, MessageExt got) {
        Check.equal(
                "what it keeps",
                List.of(id, "poison", "paid", "o-1", "eu"),
                Arrays.asList(
                        got.getMsgId(), Inbox.text(got), got.getTags(), got.getKeys(), got.getUserProperty("region")));
    }

    private static void expectDeadLetter(Scene scene, String id) throws Exception {
        var letters = deadLetters(scene);
        Check.equal("the dead letters", 1, letters.size());
        expectIntact(id, letters.get(0));
        Check.equal("its first topic", scene.name, letters.get(0).getProperty("RETRY_TOPIC"));
    }

    private static List<MessageExt> deadLetters(Scene scene) throws Exception {
        String topic = "%DLQ%" + scene.name;
        Check.becomes(
                "the dead-letter topic's queues", 1, () -> scene.route(topic).readQueues());
        var queue = new MessageQueue(topic, scene.route(topic).broker(), 0);
        var reader = scene.pullConsumer(scene.name + "-undertaker");
        Check.becomes("there is a dead letter", true, () -> reader.maxOffset(queue) > 0);
        return reader.pull(queue, "*", 0, 32).getMsgFoundList();
    }
}
