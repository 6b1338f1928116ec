import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/** Lite-pull consumers, and single pulls. */
@SuppressWarnings("deprecation")
class Pulling {
    static void liteSubscribeAndCommit(Scene scene) throws Exception {
        scene.createTopic(2);
        var bodies = scene.send(Scene.numbered("old", 20));
        var first = scene.liteConsumer();
        first.subscribe(scene.name, "*");
        first.start();
        Check.equal("the bodies", Inbox.sorted(bodies), Inbox.sorted(poll(first, 20)));
        first.commitSync();
        first.shutdown();
        Check.becomes("the stored offsets", 20L, () -> scene.storedOffsets(scene.name));

        var later = scene.send(Scene.numbered("new", 6));
        var second = scene.liteConsumer();
        second.subscribe(scene.name, "*");
        second.start();
        Check.equal("the bodies after a restart", later, Inbox.sorted(poll(second, 6)));
    }

    static void liteAssignAndSeek(Scene scene) throws Exception {
        var queues = scene.createTopic(2);
        var bodies = Scene.numbered("m", 10);
        scene.producer().send(scene.message("elsewhere"), queues.get(0));
        for (String body : bodies) scene.producer().send(scene.message(body), queues.get(1));
        var consumer = scene.liteConsumer();
        consumer.start();
        scene.awaitFirstPoll(consumer);
        Check.equal("the queues", 2, consumer.fetchMessageQueues(scene.name).size());
        consumer.assign(List.of(queues.get(1)));
        Check.equal("the queue's bodies", bodies, poll(consumer, 10));
        consumer.commitSync();
        consumer.shutdown();
        var asker = scene.pullConsumer(scene.name);
        Check.becomes("the stored offset", 10L, () -> asker.fetchConsumeOffset(queues.get(1), true));

        // It is paused, since a seek interrupts the pull under way, and the client forgets the seek if that costs it
        // the connection.
        var seeker = scene.liteConsumer();
        seeker.assign(List.of(queues.get(1)));
        seeker.pause(List.of(queues.get(1)));
        seeker.start();
        scene.awaitFirstPoll(seeker);
        seeker.seek(queues.get(1), 7);
        seeker.resume(List.of(queues.get(1)));
        Check.equal("the bodies after a seek", bodies.subList(7, 10), poll(seeker, 3));
    }

    static void offsets(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        var consumer = scene.pullConsumer(scene.name);
        Check.equal("an empty queue's end", 0L, consumer.maxOffset(queue));
        scene.send(Scene.numbered("old", 3));
        Check.becomes("the end", 3L, () -> consumer.maxOffset(queue));
        // It is the broker's time that counts. RocketMQ also takes offsets only from a group that has pulled.
        long betweenMs = consumer.pull(queue, "*", 2, 1).getMsgFoundList().get(0).getStoreTimestamp() + 50;
        Check.becomes("that time has passed", true, () -> System.currentTimeMillis() > betweenMs + 50);
        scene.send(Scene.numbered("new", 2));
        Check.becomes("the end", 5L, () -> consumer.maxOffset(queue));
        Check.equal("the start", 0L, consumer.minOffset(queue));
        Check.equal("the offset at a time", 3L, consumer.searchOffset(queue, betweenMs));
        Check.equal("the offset before all", 0L, consumer.searchOffset(queue, 1));

        for (long offset : new long[] {4, 2}) {
            consumer.getDefaultMQPullConsumerImpl().updateConsumeOffsetToBroker(queue, offset, false);
            Check.equal("the stored offset", offset, consumer.fetchConsumeOffset(queue, true));
        }
    }

    static void statuses(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        for (String body : Scene.numbered("m", 5)) {
            Message message = scene.message(body);
            message.setTags("plain");
            scene.send(message);
        }
        var consumer = scene.pullConsumer(scene.name);
        Check.becomes("the end", 5L, () -> consumer.maxOffset(queue));
        PullResult found = consumer.pull(queue, "*", 1, 3);
        Check.equal("the bodies", List.of("m1", "m2", "m3"), Inbox.texts(found.getMsgFoundList()));
        Check.equal(
                "the next, least and greatest offsets",
                List.of(4L, 0L, 5L),
                List.of(found.getNextBeginOffset(), found.getMinOffset(), found.getMaxOffset()));
        Check.equal(
                "an earlier offset",
                List.of("m2"),
                Inbox.texts(consumer.pull(queue, "*", 2, 1).getMsgFoundList()));
        expect(PullStatus.NO_NEW_MSG, 5, consumer.pull(queue, "*", 5, 3));
        expect(PullStatus.NO_MATCHED_MSG, 5, consumer.pull(queue, "other", 0, 32));
        Check.equal(
                "a pull past the end",
                PullStatus.OFFSET_ILLEGAL,
                consumer.pull(queue, "*", 99, 3).getPullStatus());
    }

    /** The broker may hold this pull for 20 s. One that comes to lead answers it early. */
    static void longPoll(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        var consumer = scene.pullConsumer(scene.name);
        scene.producer();
        var emptyAnswers = new AtomicInteger();
        var pull = new FutureTask<>(() -> {
            while (true) {
                PullResult result = consumer.pullBlockIfNotFound(queue, "*", 0, 32);
                if (result.getPullStatus() == PullStatus.FOUND || emptyAnswers.incrementAndGet() > 2) return result;
            }
        });
        new Thread(pull).start();
        Thread.sleep(1000);
        Check.that(!pull.isDone(), "the pull is held");
        scene.send(List.of("wake up"));
        Check.equal(
                "the bodies",
                List.of("wake up"),
                Inbox.texts(pull.get(10, TimeUnit.SECONDS).getMsgFoundList()));
    }

    private static void expect(PullStatus status, long nextOffset, PullResult result) {
        Check.equal(
                "the status and next offset",
                List.of(status, nextOffset),
                List.of(result.getPullStatus(), result.getNextBeginOffset()));
    }

    private static List<String> poll(DefaultLitePullConsumer consumer, int count) throws Exception {
        var bodies = new ArrayList<String>();
        long deadline = System.currentTimeMillis() + Check.PATIENCE_MS;
        while (bodies.size() < count && System.currentTimeMillis() < deadline)
            bodies.addAll(Inbox.texts(consumer.poll(200)));
        return bodies;
    }
}
