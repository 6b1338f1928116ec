import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.MessageExt;

/** The Java halves of the tests in test_failover.py. */
class Failover {
    private static final int QUEUES = 4;
    private static final int SENDS_EACH_SIDE = 200;

    /** A producer and a consumer with default settings go on while the test kills a broker. */
    static void sendAndConsume(Scene scene) throws Exception {
        scene.createTopic(QUEUES);
        var consumer = new DefaultMQPushConsumer(scene.name);
        scene.atEnd(consumer::shutdown);
        Inbox inbox = scene.consume(consumer);
        var producer = new DefaultMQProducer(scene.name);
        scene.atEnd(producer::shutdown);
        producer.start();
        // By default a new consumer may start at the end, so only what follows this is owed to it.
        Check.becomes("the queues that the consumer reads", (long) QUEUES, () -> {
            producer.send(scene.message("warm-up"));
            return inbox.messages.stream()
                    .map(MessageExt::getQueueId)
                    .distinct()
                    .count();
        });

        var acknowledgedMs = new ConcurrentSkipListMap<Integer, Long>();
        var failures = new AtomicInteger();
        var stop = new AtomicBoolean();
        scene.atEnd(() -> stop.set(true));
        var sender = new Thread(() -> {
            for (int number = 0; !stop.get(); number++) {
                try {
                    Thread.sleep(5);
                    if (producer.send(scene.message("" + number)).getSendStatus() == SendStatus.SEND_OK) {
                        acknowledgedMs.put(number, System.currentTimeMillis());
                    }
                } catch (Exception error) {
                    failures.incrementAndGet();
                }
            }
        });
        sender.start();
        Check.becomes("sends are acknowledged", true, () -> acknowledgedMs.size() >= SENDS_EACH_SIDE);
        scene.meet("sending");
        int before = acknowledgedMs.size();
        Check.becomes("sends are acknowledged again", true, () -> acknowledgedMs.size() >= before + SENDS_EACH_SIDE);
        stop.set(true);
        sender.join();
        Check.becomes(
                "what was acknowledged and not consumed",
                List.of(),
                () -> acknowledgedMs.keySet().stream()
                        .filter(number -> !inbox.has("" + number))
                        .toList());
        scene.meet(figures(acknowledgedMs, inbox, failures.get()));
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

    /** The consumer's pause runs from one acknowledgement to the delivery of the next message, so one stalled queue counts. */
    private static String figures(Map<Integer, Long> acknowledgedMs, Inbox inbox, int failures) {
        long producerMs = 0,
                consumerMs = 0,
                lastMs = acknowledgedMs.values().iterator().next();
        for (var sent : acknowledgedMs.entrySet()) {
            producerMs = Math.max(producerMs, sent.getValue() - lastMs);
            consumerMs = Math.max(consumerMs, inbox.firstSeenMs("" + sent.getKey()) - lastMs);
            lastMs = sent.getValue();
        }
        return String.format(
                "{\"producer_pause_ms\": %d, \"consumer_pause_ms\": %d, \"failed_sends\": %d, \"acknowledged\": %s}",
                producerMs, consumerMs, failures, acknowledgedMs.keySet());
    }
}
