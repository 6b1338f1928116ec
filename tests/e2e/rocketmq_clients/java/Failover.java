import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** The Java halves of the tests in test_failover.py. */
class Failover {
    private static final int QUEUES = 4;
    // Each has its own connections, so that one is likely to be waiting for the leader's answer when it dies.
    private static final int SENDERS = 6;
    private static final int SENDS_EACH_SIDE = 600;

    /** From a sender's previous acknowledgement to this one. */
    private record Span(long sinceMs, long untilMs) {}

    /** Producers and a consumer with default settings go on while the test kills a broker. */
    static void sendAndConsume(Scene scene) throws Exception {
        scene.createTopic(QUEUES);
        var consumer = new DefaultMQPushConsumer(scene.name);
        scene.atEnd(consumer::shutdown);
        Inbox inbox = scene.consume(consumer);
        var producer = defaultProducer(scene);
        // By default a new consumer may start at the end, so only what follows this is owed to it.
        Check.becomes("the queues that the consumer reads", (long) QUEUES, () -> {
            producer.send(scene.message("warm-up"));
            return inbox.messages.stream()
                    .map(MessageExt::getQueueId)
                    .distinct()
                    .count();
        });

        var acknowledged = new ConcurrentHashMap<String, Span>();
        var failures = new AtomicInteger();
        var stop = new AtomicBoolean();
        scene.atEnd(() -> stop.set(true));
        var senders = new ArrayList<Thread>();
        for (String sender : Scene.numbered("sender", SENDERS)) {
            var own = defaultProducer(scene);
            senders.add(new Thread(() -> {
                long sinceMs = System.currentTimeMillis();
                boolean stored = true;
                for (int number = 0; !(stop.get() && stored); number++) {
                    String body = sender + "-" + number;
                    if (stored = isAcknowledged(own, scene.message(body))) {
                        acknowledged.put(body, new Span(sinceMs, sinceMs = System.currentTimeMillis()));
                    } else {
                        failures.incrementAndGet();
                    }
                }
            }));
        }
        senders.forEach(Thread::start);
        Check.becomes("sends are acknowledged", true, () -> acknowledged.size() >= SENDS_EACH_SIDE);
        scene.meet("sending");
        int before = acknowledged.size();
        Check.becomes("sends are acknowledged again", true, () -> acknowledged.size() >= before + SENDS_EACH_SIDE);
        stop.set(true);
        Check.becomes("each sender is answered", false, () -> senders.stream().anyMatch(Thread::isAlive));
        Check.becomes(
                "how many were acknowledged and not consumed",
                0L,
                () -> acknowledged.keySet().stream()
                        .filter(body -> !inbox.has(body))
                        .count());
        scene.meet(figures(acknowledged, inbox, failures.get()));
    }

    /** The test moves the lead, and these clients go on with the routes that they have. */
    static void staleRoutes(Scene scene) throws Exception {
        var queue = scene.createTopic(1).get(0);
        var inbox = new Inbox();
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, "*");
        consumer.registerMessageListener((MessageListenerOrderly) (batch, context) -> {
            inbox.consumeMessage(batch, null);
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
        var transactional = Transactions.producer(scene, new Inbox(), count -> LocalTransactionState.COMMIT_MESSAGE);
        transactional.send(scene.message("before"), queue);
        inbox.expect("before");
        scene.meet("consuming");
        long startMs = System.currentTimeMillis();
        // A send to a chosen queue is not tried again elsewhere.
        transactional.send(scene.message("after"), queue);
        Transactions.send(scene, transactional, "checked", LocalTransactionState.UNKNOW);
        Check.becomes("the bodies", List.of("before", "after", "checked"), () -> Inbox.texts(inbox.messages));
        scene.meet("" + (System.currentTimeMillis() - startMs));
        consumer.shutdown();
        Check.becomes("the stored offset", 3L, () -> scene.storedOffsets(scene.name));
    }

    private static DefaultMQProducer defaultProducer(Scene scene) throws Exception {
        var producer = new DefaultMQProducer(scene.name);
        scene.atEnd(producer::shutdown);
        producer.start();
        return producer;
    }

    private static boolean isAcknowledged(DefaultMQProducer producer, Message message) {
        try {
            Thread.sleep(1);
            return producer.send(message).getSendStatus() == SendStatus.SEND_OK;
        } catch (Exception error) {
            return false;
        }
    }

    /** Each pause is that of the worst message, so one stalled sender or queue counts. */
    private static String figures(Map<String, Span> acknowledged, Inbox inbox, int failures) {
        long producerMs = 0, consumerMs = 0;
        for (var sent : acknowledged.entrySet()) {
            Span span = sent.getValue();
            producerMs = Math.max(producerMs, span.untilMs() - span.sinceMs());
            consumerMs = Math.max(consumerMs, inbox.firstSeenMs(sent.getKey()) - span.sinceMs());
        }
        return String.format(
                "{\"producer_pause_ms\": %d, \"consumer_pause_ms\": %d, \"failed_sends\": %d, \"acknowledged\": \"%s\"}",
                producerMs, consumerMs, failures, String.join(" ", acknowledged.keySet()));
    }
}
