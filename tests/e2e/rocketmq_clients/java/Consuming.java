import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/** Push consumers. */
@SuppressWarnings("deprecation")
class Consuming {
    /** A client balances by itself every 20 s. Anything sooner is the work of the broker's notice. */
    private static final int NOTICE_MS = 15_000;

    static void eachGroupGetsEverything(Scene scene) throws Exception {
        scene.createTopic(4);
        Inbox early = scene.consume();
        var bodies = scene.send(Scene.numbered("m", 40));
        early.expect(bodies);
        scene.consume(scene.pushConsumer(scene.name + "-late")).expect(bodies);
    }

    static void resumesAtStoredOffsets(Scene scene) throws Exception {
        scene.createTopic(2);
        var first = scene.pushConsumer(scene.name);
        scene.consume(first).expect(scene.send(Scene.numbered("old", 10)));
        first.shutdown();
        Check.becomes("the stored offsets", 10L, () -> scene.storedOffsets(scene.name));
        var later = scene.send(Scene.numbered("new", 10));
        scene.consume().expect(later);
    }

    static void rebalancing(Scene scene) throws Exception {
        scene.createTopic(4);
        DefaultMQPushConsumer first = scene.pushConsumer(scene.name), second = scene.pushConsumer(scene.name);
        long startMs = System.currentTimeMillis();
        Inbox firstInbox = scene.consume(first);
        Check.becomes("a lone member's queues", 4, () -> held(scene, first).size());
        Inbox secondInbox = scene.consume(second);
        Check.becomes(
                "the shares",
                List.of(2, 2),
                () -> List.of(held(scene, first).size(), held(scene, second).size()));
        Check.equal("the members", Set.of(first.buildMQClientId(), second.buildMQClientId()), members(scene, first));

        scene.send(Scene.numbered("m", 20));
        var both = new ArrayList<>(Inbox.texts(firstInbox.take(10)));
        both.addAll(Inbox.texts(secondInbox.take(10)));
        Check.equal("what the two got", Inbox.sorted(Scene.numbered("m", 20)), Inbox.sorted(both));

        second.shutdown();
        Check.becomes(
                "the remaining member's queues", 4, () -> held(scene, first).size());
        Check.that(System.currentTimeMillis() - startMs < NOTICE_MS, "the first member was told of each change");
        Check.equal("the members", Set.of(first.buildMQClientId()), members(scene, first));
        var later = scene.send(Scene.numbered("later", 8));
        Check.becomes(
                "it has the later messages",
                true,
                () -> Inbox.texts(firstInbox.messages).containsAll(later));
    }

    static void orderly(Scene scene) throws Exception {
        var queues = scene.createTopic(2);
        var bodies = Scene.numbered("step", 15);
        for (String body : bodies) {
            for (MessageQueue queue : queues) scene.producer().send(scene.message(body), queue);
        }
        Map<Integer, List<String>> done = new ConcurrentHashMap<>();
        var stumbled = new AtomicBoolean();
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, "*");
        consumer.setSuspendCurrentQueueTimeMillis(100);
        consumer.registerMessageListener((MessageListenerOrderly) (batch, context) -> {
            String body = Inbox.text(batch.get(0));
            if (body.equals("step7") && !stumbled.getAndSet(true))
                return ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
            done.computeIfAbsent(batch.get(0).getQueueId(), id -> new CopyOnWriteArrayList<>())
                    .add(body);
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
        Check.becomes("each queue's steps", Map.of(0, bodies, 1, bodies), () -> done);
    }

    static void queueLocks(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        DefaultMQPushConsumer first = scene.pushConsumer(scene.name), second = scene.pushConsumer(scene.name);
        for (var consumer : List.of(first, second)) {
            // Their own topic has nothing to do with the queue, so only the calls below lock it.
            consumer.subscribe(scene.createTopic(scene.name + "-idle", 1).get(0).getTopic(), "*");
            scene.listen(consumer);
        }
        var firstLocks = first.getDefaultMQPushConsumerImpl().getRebalanceImpl();
        var secondLocks = second.getDefaultMQPushConsumerImpl().getRebalanceImpl();
        Check.that(firstLocks.lock(queue), "a free queue is locked");
        Check.that(!secondLocks.lock(queue), "another member is refused");
        Check.that(firstLocks.lock(queue), "the holder renews");
        secondLocks.unlock(queue, false);
        Check.that(!secondLocks.lock(queue), "only the holder can unlock");
        firstLocks.unlock(queue, false);
        Check.that(secondLocks.lock(queue), "an unlocked queue passes on");
    }

    static void broadcast(Scene scene) throws Exception {
        scene.createTopic(2);
        var bodies = new ArrayList<>(scene.send(Scene.numbered("before", 6)));
        var inboxes = new ArrayList<Inbox>();
        for (int member = 0; member < 2; member++) {
            var consumer = scene.pushConsumer(scene.name);
            // The enum's package differs between the versions.
            consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
            inboxes.add(scene.consume(consumer));
        }
        bodies.addAll(scene.send(Scene.numbered("after", 6)));
        for (Inbox inbox : inboxes) inbox.expect(bodies);
    }

    static void tagFilter(Scene scene) throws Exception {
        scene.createTopic(1);
        // "Aa" and "BB" have the same hash code.
        for (String tag : List.of("paid", "created", "BB", "", "Aa", "paid-late", "refunded")) {
            Message message = scene.message("tag " + tag);
            if (!tag.isEmpty()) message.setTags(tag);
            scene.send(message);
        }
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, "paid || Aa || refunded");
        scene.listen(consumer).expect("tag paid", "tag Aa", "tag refunded");
    }

    /** The client does not evaluate SQL, so this is all the broker's work. */
    static void sqlFilter(Scene scene) throws Exception {
        scene.createTopic(1);
        for (int amount = 0; amount < 12; amount++) {
            Message message = scene.message("m" + amount);
            message.setTags(amount % 2 == 0 ? "even" : "odd");
            message.putUserProperty("amount", "" + amount);
            if (amount == 11) message.putUserProperty("region", "eu");
            scene.send(message);
        }
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(
                scene.name,
                MessageSelector.bySql("(TAGS = 'even' AND amount BETWEEN 3 AND 8) OR region IN ('eu', 'uk')"));
        scene.listen(consumer).expect("m4", "m6", "m8", "m11");
    }

    static void sqlFilterOnKeysAndIds(Scene scene) throws Exception {
        scene.createTopic(1);
        scene.send(scene.message("skipped"));
        Message keyed = scene.message("keyed");
        keyed.setKeys(List.of("o-1", "c-7"));
        scene.send(keyed);
        Message sharded = scene.message("sharded");
        sharded.putUserProperty("__SHARDINGKEY", "s-1");
        scene.send(sharded);
        Message labelled = scene.message("labelled");
        labelled.putUserProperty("tags", "own");
        scene.send(labelled);
        String id = scene.send(scene.message("named")).getMsgId();
        var consumer = scene.pushConsumer(scene.name);
        String condition = "KEYS = 'o-1 c-7' OR __SHARDINGKEY = 's-1' OR tags = 'own' OR UNIQ_KEY = '" + id + "'";
        consumer.subscribe(scene.name, MessageSelector.bySql(condition));
        scene.listen(consumer).expect("keyed", "sharded", "labelled", "named");
    }

    static void badSql(Scene scene) throws Exception {
        scene.createTopic(1);
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, MessageSelector.bySql("amount >>> AND"));
        Check.refused("a consumer with bad SQL", () -> scene.listen(consumer), 23);
    }

    static Set<MessageQueue> held(Scene scene, DefaultMQPushConsumer consumer) {
        var queues = consumer.getDefaultMQPushConsumerImpl()
                .getRebalanceImpl()
                .getProcessQueueTable()
                .keySet();
        return queues.stream()
                .filter(queue -> queue.getTopic().equals(scene.name))
                .collect(Collectors.toSet());
    }

    private static Set<String> members(Scene scene, DefaultMQPushConsumer asker) {
        return Set.copyOf(MQClientManager.getInstance()
                .getOrCreateMQClientInstance(asker)
                .findConsumerIdList(scene.name, scene.name));
    }
}
