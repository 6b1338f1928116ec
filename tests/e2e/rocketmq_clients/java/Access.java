import java.util.List;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.command.topic.UpdateTopicSubCommand;

/** Access keys, over TLS. On topics that start with "Access", `sender` may produce and `reader` may consume. */
@SuppressWarnings("deprecation")
class Access {
    private static final int NO_PERMISSION = 16;

    static void signedSendAndConsume(Scene scene) throws Exception {
        scene.createTopic(2);
        scene.keys = Scene.keysOf("sender");
        Check.that(scene.producer().isUseTLS(), "the client uses TLS");
        scene.send(List.of("one", "订单 ".repeat(5000)));
        scene.producer().send(List.of(scene.message("two"), scene.message("three")));
        scene.keys = Scene.keysOf("reader");
        var consumer = scene.pushConsumer(scene.name);
        scene.consume(consumer).expect("one", "订单 ".repeat(5000), "two", "three");
        consumer.shutdown();
        Check.becomes("the stored offsets", 4L, () -> scene.storedOffsets(scene.name));
    }

    static void noKeys(Scene scene) throws Exception {
        expectShutOut(scene, null);
    }

    static void wrongSecret(Scene scene) throws Exception {
        expectShutOut(
                scene, new SessionCredentials("admin", Scene.keysOf("sender").getSecretKey()));
    }

    static void unknownUser(Scene scene) throws Exception {
        expectShutOut(
                scene, new SessionCredentials("stranger", Scene.keysOf("admin").getSecretKey()));
    }

    static void readerCannotSend(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        scene.keys = Scene.keysOf("reader");
        Check.refused("a reader's send", () -> scene.producer().send(scene.message("no"), queue), NO_PERMISSION);
        Check.equal("the queue's end", 0L, scene.admin().maxOffset(queue));
    }

    static void senderCannotRead(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        scene.keys = Scene.keysOf("sender");
        scene.send(List.of("private"));
        Check.refused("a sender's pull", () -> scene.pullConsumer(scene.name).pull(queue, "*", 0, 1), NO_PERMISSION);
    }

    static void otherTopic(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic("Other" + scene.name, 1).get(0);
        scene.keys = Scene.keysOf("sender");
        Check.fails("a send", () -> scene.producer().send(new Message(queue.getTopic(), new byte[1]), queue));
        Check.equal("the queue's end", 0L, scene.admin().maxOffset(queue));
        scene.keys = Scene.keysOf("admin");
        scene.newProducer().send(new Message(queue.getTopic(), new byte[1]));
        scene.keys = Scene.keysOf("reader");
        Check.fails("a pull", () -> scene.pullConsumer(scene.name).pull(queue, "*", 0, 1));
    }

    static void onlyAdminUpdatesTopics(Scene scene) throws Exception {
        scene.createTopic(1);
        String arguments = "-b " + scene.master() + " -t " + scene.name + " -w 2 -r 2";
        scene.keys = Scene.keysOf("sender");
        Check.refused(
                "a sender's updateTopic",
                () -> Mqadmin.run(scene, new UpdateTopicSubCommand(), arguments),
                NO_PERMISSION);
        Check.equal("the queues", 1, scene.route(scene.name).writeQueues());
        scene.keys = Scene.keysOf("admin");
        Mqadmin.run(scene, new UpdateTopicSubCommand(), arguments);
        Check.becomes("the queues", 2, () -> scene.route(scene.name).writeQueues());
    }

    /** RocketMQ's name server gives anyone a route and mqcluster's does not, so one call goes straight to the broker. */
    private static void expectShutOut(Scene scene, SessionCredentials keys) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        scene.send(List.of("private"));
        String master = scene.master();
        scene.keys = keys;
        var stranger = scene.newProducer();
        var api = MQClientManager.getInstance()
                .getOrCreateMQClientInstance(stranger)
                .getMQClientAPIImpl();
        Check.refused(
                "a request to the broker",
                () -> api.getTopicStatsInfo(master, scene.name, Check.PATIENCE_MS),
                NO_PERMISSION);
        Check.fails("a send", () -> stranger.send(scene.message("no")));
        Check.fails("a pull", () -> scene.pullConsumer(scene.name).pull(queue, "*", 0, 1));
        Check.equal("the queue's end", 1L, scene.admin().maxOffset(queue));
    }
}
