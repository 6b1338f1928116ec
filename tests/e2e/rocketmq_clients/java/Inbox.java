import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyContext;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** A listener that accepts every message, and keeps it. */
class Inbox implements MessageListenerConcurrently {
    final List<MessageExt> messages = new CopyOnWriteArrayList<>();
    private final Map<String, Long> firstSeenMs = new ConcurrentHashMap<>();

    static String text(Message message) {
        return new String(message.getBody(), StandardCharsets.UTF_8);
    }

    static List<String> texts(Collection<? extends Message> messages) {
        return messages.stream().map(Inbox::text).toList();
    }

    static List<String> sorted(Collection<String> bodies) {
        return bodies.stream().sorted().toList();
    }

    @Override
    public ConsumeConcurrentlyStatus consumeMessage(List<MessageExt> batch, ConsumeConcurrentlyContext context) {
        batch.forEach(message -> firstSeenMs.putIfAbsent(text(message), System.currentTimeMillis()));
        messages.addAll(batch);
        return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
    }

    /** Waits until these bodies have come, each once and in any order, and no others. */
    void expect(Collection<String> bodies) throws Exception {
        Check.becomes("the bodies consumed", sorted(bodies), () -> sorted(texts(messages)));
    }

    void expect(String... bodies) throws Exception {
        expect(List.of(bodies));
    }

    List<MessageExt> take(int count) throws Exception {
        Check.becomes("the number of messages consumed", count, messages::size);
        return new ArrayList<>(messages);
    }

    MessageExt get(String body) {
        return messages.stream()
                .filter(message -> text(message).equals(body))
                .findFirst()
                .orElseThrow();
    }

    boolean has(String body) {
        return firstSeenMs.containsKey(body);
    }

    long firstSeenMs(String body) {
        return firstSeenMs.get(body);
    }
}
