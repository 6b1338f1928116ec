import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;

/** Makes the calls of RocketMQ's Java client that lines on stdin ask for. clients.py describes the lines. */
public class Driver {
    static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    static final Map<String, Producer> producers = new HashMap<>();
    static final Map<String, SimpleConsumer> consumers = new HashMap<>();
    static final Map<String, MessageView> received = new HashMap<>();
    static final Map<String, Queue<MessageView>> pushed = new HashMap<>();
    static final Map<String, Integer> attempts = new ConcurrentHashMap<>();
    static ClientConfiguration configuration;

    public static void main(String[] arguments) throws Exception {
        configuration = ClientConfiguration.newBuilder()
            .setEndpoints(arguments[0]).enableSsl(false).setRequestTimeout(Duration.ofSeconds(20)).build();
        var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var fields = new HashMap<String, String>();
            for (String pair : line.split(" ")[1].split("&")) {
                fields.put(pair.split("=")[0], URLDecoder.decode(pair.split("=")[1], UTF_8));
            }
            try {
                say("ok", call(line.split(" ")[0], fields));
            } catch (Exception error) {
                say("error", Map.of("text", error + " " + error.getCause()));
            }
        }
        System.exit(0);
    }

    static Map<String, String> call(String name, Map<String, String> fields) throws Exception {
        String topic = fields.get("topic"), group = fields.get("group");
        var invisible = Duration.ofSeconds(Long.parseLong(fields.getOrDefault("invisible_s", "0")));
        switch (name) {
            case "start_producer" -> producers.put(topic, PROVIDER.newProducerBuilder()
                .setClientConfiguration(configuration).setTopics(topic).setTransactionChecker(Driver::check).build());
            case "send" -> {
                return send(producers.get(topic), fields);
            }
            case "recall" -> {
                var receipt = producers.get(topic).recallMessage(topic, fields.get("handle"));
                return Map.of("id", receipt.getMessageId().toString());
            }
            case "start_simple" -> consumers.put(group, PROVIDER.newSimpleConsumerBuilder()
                .setClientConfiguration(configuration).setConsumerGroup(group)
                .setSubscriptionExpressions(subscription(fields)).setAwaitDuration(Duration.ofSeconds(5)).build());
            case "start_push" -> {
                var seen = new ConcurrentLinkedQueue<MessageView>();
                pushed.put(group, seen);
                PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(group)
                    .setSubscriptionExpressions(subscription(fields))
                    .setMessageListener(message -> listen(message, seen)).build();
            }
            case "receive" -> {
                for (var message : consumers.get(group).receive(16, invisible)) {
                    received.put(group + message.getMessageId(), message);
                    show(message);
                }
            }
            case "ack" -> consumers.get(group).ack(received.get(group + fields.get("id")));
            case "hide" -> consumers.get(group).changeInvisibleDuration(received.get(group + fields.get("id")), invisible);
            case "take_pushed" -> {
                Thread.sleep(50);
                for (MessageView message; (message = pushed.get(group).poll()) != null; ) {
                    show(message);
                }
            }
            default -> throw new IllegalArgumentException(name);
        }
        return Map.of();
    }

    static Map<String, String> send(Producer producer, Map<String, String> fields) throws Exception {
        var builder = PROVIDER.newMessageBuilder();
        fields.forEach((name, value) -> {
            switch (name) {
                case "topic" -> builder.setTopic(value);
                case "body" -> builder.setBody(value.getBytes(UTF_8));
                case "tag" -> builder.setTag(value);
                case "key" -> builder.setKeys(value);
                case "order" -> builder.setMessageGroup(value);
                case "due_s" -> builder.setDeliveryTimestamp(Long.parseLong(value) * 1000);
                case "transaction" -> { }
                default -> builder.addProperty(name, value);
            }
        });
        String ending = fields.get("transaction");
        var transaction = ending == null ? null : producer.beginTransaction();
        var receipt = ending == null ? producer.send(builder.build()) : producer.send(builder.build(), transaction);
        if ("commit".equals(ending)) {
            transaction.commit();
        } else if ("rollback".equals(ending)) {
            transaction.rollback();
        }
        return Map.of("id", receipt.getMessageId().toString(), "handle", receipt.getRecallHandle());
    }

    static Map<String, FilterExpression> subscription(Map<String, String> fields) {
        return Map.of(fields.get("topic"), fields.containsKey("sql")
            ? new FilterExpression(fields.get("sql"), FilterExpressionType.SQL92)
            : new FilterExpression(fields.getOrDefault("tags", "*")));
    }

    static TransactionResolution check(MessageView message) {
        return body(message).endsWith("commit") ? TransactionResolution.COMMIT : TransactionResolution.ROLLBACK;
    }

    static ConsumeResult listen(MessageView message, Queue<MessageView> seen) {
        seen.add(message);
        int failures = Integer.parseInt(message.getProperties().getOrDefault("failures", "0"));
        boolean fails = attempts.merge(message.getMessageId().toString(), 1, Integer::sum) <= failures;
        return fails ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    }

    static String body(MessageView message) {
        return UTF_8.decode(message.getBody()).toString();
    }

    static void show(MessageView message) {
        say("message", Map.of(
            "id", message.getMessageId().toString(),
            "body", body(message),
            "tag", message.getTag().orElse(""),
            "keys", String.join(" ", message.getKeys()),
            "order", message.getMessageGroup().orElse(""),
            "amount", message.getProperties().getOrDefault("amount", ""),
            "attempt", String.valueOf(message.getDeliveryAttempt())));
    }

    static void say(String kind, Map<String, String> fields) {
        System.out.println("> " + kind + " " + fields.entrySet().stream()
            .map(field -> field.getKey() + "=" + URLEncoder.encode(field.getValue(), UTF_8))
            .collect(Collectors.joining("&")));
    }
}
