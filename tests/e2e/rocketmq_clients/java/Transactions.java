import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.function.IntFunction;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/**
 * The brokers check back after 1 s, and then every second. A checker here commits only once, since RocketMQ may ask
 * again before it has noted a commit, and would then store the message twice.
 */
class Transactions {
    private static final LocalTransactionState COMMIT = LocalTransactionState.COMMIT_MESSAGE;
    private static final LocalTransactionState ROLLBACK = LocalTransactionState.ROLLBACK_MESSAGE;
    private static final LocalTransactionState UNKNOWN = LocalTransactionState.UNKNOW;

    static void commitAndRollBack(Scene scene) throws Exception {
        scene.createTopic(1);
        var producer = producer(scene, new Inbox(), count -> UNKNOWN);
        send(scene, producer, "rolled back", ROLLBACK);
        send(scene, producer, "undecided", UNKNOWN);
        String id = send(scene, producer, "committed", COMMIT);
        Inbox inbox = scene.consume();
        inbox.expect("committed");
        expectIntact(scene, id, inbox.get("committed"));
        Check.equal("the next offset", 1L, scene.send(scene.message("plain")).getQueueOffset());
    }

    static void backCheckCommits(Scene scene) throws Exception {
        scene.createTopic(1);
        Inbox inbox = scene.consume(), checks = new Inbox();
        var producer = producer(scene, checks, count -> count == 2 ? COMMIT : UNKNOWN);
        String id = send(scene, producer, "checked", UNKNOWN);
        inbox.expect("checked");
        Check.that(checks.messages.size() >= 2, "it was checked again after an unknown");
        expectIntact(scene, id, checks.get("checked"));
        Check.equal("the transaction's id", id, checks.get("checked").getTransactionId());
        expectIntact(scene, id, inbox.get("checked"));
    }

    static void backCheckRollsBack(Scene scene) throws Exception {
        scene.createTopic(1);
        var checks = new Inbox();
        send(scene, producer(scene, checks, count -> ROLLBACK), "checked", UNKNOWN);
        Check.becomes("it was checked", true, () -> !checks.messages.isEmpty());
        Check.becomes("the checks have stopped", true, () -> {
            int count = checks.messages.size();
            Thread.sleep(2500);
            return checks.messages.size() == count;
        });
        Check.equal("the next offset", 0L, scene.send(scene.message("plain")).getQueueOffset());
    }

    static void anotherProducerAnswers(Scene scene) throws Exception {
        scene.createTopic(1);
        var first = producer(scene, new Inbox(), count -> UNKNOWN);
        send(scene, first, "orphan", UNKNOWN);
        first.shutdown();
        producer(scene, new Inbox(), count -> count == 1 ? COMMIT : UNKNOWN)
                .send(scene.message("own")); // so that it knows the broker
        scene.consume().expect("orphan", "own");
    }

    static void immunityPutsTheCheckOff(Scene scene) throws Exception {
        scene.createTopic(1);
        var checks = new Inbox();
        var producer = producer(scene, checks, count -> UNKNOWN);
        Message immune = scene.message("immune");
        immune.putUserProperty("CHECK_IMMUNITY_TIME_IN_SECONDS", "600");
        Callable<LocalTransactionState> slowWork = () -> {
            send(scene, producer, "later", UNKNOWN);
            Check.becomes("the later one was checked twice", true, () -> checks.messages.size() >= 2);
            return COMMIT;
        };
        producer.sendMessageInTransaction(immune, slowWork);
        scene.consume().expect("immune");
        Check.that(!checks.has("immune"), "it was not checked");
    }

    static void aCommitFollowsAnEarlyCheckThatFoundNothing(Scene scene) throws Exception {
        scene.createTopic(1);
        var checks = new Inbox();
        Callable<LocalTransactionState> slowWork = () -> {
            Check.becomes("it was checked", true, () -> checks.has("slow"));
            Thread.sleep(1000); // for the answer to get there first
            return COMMIT;
        };
        producer(scene, checks, count -> ROLLBACK).sendMessageInTransaction(scene.message("slow"), slowWork);
        scene.consume().expect("slow");
    }

    /** A local transaction's argument is its outcome, or gives it. `answer` is given the number of checks so far. */
    static TransactionMQProducer producer(Scene scene, Inbox checks, IntFunction<LocalTransactionState> answer)
            throws Exception {
        var producer = new TransactionMQProducer(scene.name + "-txn", scene.hook());
        // A broker learns of a producer from its heartbeat, and the first goes out before any broker is known.
        producer.setHeartbeatBrokerInterval(1000);
        producer.setTransactionListener(new TransactionListener() {
            @Override
            public LocalTransactionState executeLocalTransaction(Message message, Object outcome) {
                try {
                    return (LocalTransactionState) (outcome instanceof Callable<?> work ? work.call() : outcome);
                } catch (Exception error) {
                    throw new IllegalStateException(error);
                }
            }

            @Override
            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                checks.consumeMessage(List.of(message), null);
                return answer.apply(checks.messages.size());
            }
        });
        return scene.start(producer);
    }

    static String send(Scene scene, TransactionMQProducer producer, String body, LocalTransactionState outcome)
            throws Exception {
        Message message = scene.message(body);
        message.setTags("transfer");
        message.setKeys("t-1");
        message.putUserProperty("amount", "12");
        var result = producer.sendMessageInTransaction(message, outcome);
        Check.equal("the half message's status", SendStatus.SEND_OK, result.getSendStatus());
        return result.getMsgId();
    }

    private static void expectIntact(Scene scene, String id, MessageExt got) {
        Check.equal(
                "what it keeps",
                List.of(scene.name, id, "transfer", "t-1", "12"),
                Arrays.asList(
                        got.getTopic(),
                        got.getProperty("UNIQ_KEY"),
                        got.getTags(),
                        got.getKeys(),
                        got.getUserProperty("amount")));
    }
}
