import java.net.InetSocketAddress;
import java.util.List;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;

@SuppressWarnings("deprecation")
class LookUp {
    static void byKey(Scene scene) throws Exception {
        scene.createTopic(2);
        send(scene, "created", "o-1", "c-7");
        send(scene, "other", "o-2", "c-7");
        send(scene, "paid", "o-1");
        Check.becomes("the messages of o-1", List.of("created", "paid"), () -> find(scene, "o-1", Long.MAX_VALUE));
        Check.equal("the messages of c-7", List.of("created", "other"), find(scene, "c-7", Long.MAX_VALUE));
        Check.refused("an unknown key", () -> find(scene, "o-3", Long.MAX_VALUE), 208);
        Check.refused("a time before the sends", () -> find(scene, "o-1", System.currentTimeMillis() - 3_600_000), 208);
    }

    /** The id that the broker gives. */
    static void byOffsetId(Scene scene) throws Exception {
        SendResult sent = sendAmongOthers(scene);
        var holder = (InetSocketAddress)
                MessageDecoder.decodeMessageId(sent.getOffsetMsgId()).getAddress();
        String address = holder.getAddress().getHostAddress() + ":" + holder.getPort();
        Check.becomes(address + ", which the client will dial, is a broker", true, () -> {
            var groups = scene.admin().examineBrokerClusterInfo().getBrokerAddrTable();
            return groups.values().iterator().next().getBrokerAddrs().containsValue(address);
        });
        expect(sent, scene.producer().viewMessage(scene.name, sent.getOffsetMsgId()));
    }

    /** The id that the client gives. */
    static void byUniqueId(Scene scene) throws Exception {
        SendResult sent = sendAmongOthers(scene);
        var lookUps = MQClientManager.getInstance()
                .getOrCreateMQClientInstance(scene.producer())
                .getMQAdminImpl();
        // viewMessage would first take this id for an offset id, and dial the address that it seems to hold.
        Check.becomes("it is indexed", true, () -> lookUps.queryMessageByUniqKey(scene.name, sent.getMsgId()) != null);
        expect(sent, lookUps.queryMessageByUniqKey(scene.name, sent.getMsgId()));
    }

    private static SendResult sendAmongOthers(Scene scene) throws Exception {
        scene.createTopic(1);
        send(scene, "before", "o-0");
        SendResult sent = send(scene, "wanted", "o-1");
        send(scene, "after", "o-2");
        return sent;
    }

    private static void expect(SendResult sent, MessageExt found) {
        Check.equal(
                "the message",
                List.of("wanted", "o-1", sent.getMsgId(), 1L),
                List.of(Inbox.text(found), found.getKeys(), found.getMsgId(), found.getQueueOffset()));
    }

    private static SendResult send(Scene scene, String body, String... keys) throws Exception {
        Message message = scene.message(body);
        message.setKeys(List.of(keys));
        return scene.send(message);
    }

    private static List<String> find(Scene scene, String key, long untilMs) throws Exception {
        return Inbox.sorted(Inbox.texts(
                scene.producer().queryMessage(scene.name, key, 32, 0, untilMs).getMessageList()));
    }
}
