import java.time.Duration;
import java.util.Collections;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.producer.Producer;

/** Sends for a time, and then consumes that backlog. The first of its two rounds warms up the JVMs on both sides. */
public class Load {
    static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    static final int THREADS = 64;
    static final double PATIENCE_S = 600;

    public static void main(String[] arguments) {
        String topic = arguments[1];
        double seconds = Double.parseDouble(arguments[2]);
        var configuration = ClientConfiguration.newBuilder()
            .setEndpoints(arguments[0]).enableSsl(false).setRequestTimeout(Duration.ofSeconds(30)).build();
        try {
            var producer = PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(topic).build();
            for (int round = 0; round < 2; round++) {
                double start = now();
                int count = send(producer, topic, start + seconds);
                double sent = count / (now() - start);
                System.out.println("{\"sent\": " + sent + ", \"received\": " + consume(configuration, topic, count) + "}");
            }
            Runtime.getRuntime().halt(0);
        } catch (Exception error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static int send(Producer producer, String topic, double until) throws Exception {
        Callable<Integer> sender = () -> {
            int count = 0;
            for (; now() < until; count++) {
                producer.send(PROVIDER.newMessageBuilder().setTopic(topic).setBody(new byte[100]).build());
            }
            return count;
        };
        int total = 0;
        for (var count : Executors.newFixedThreadPool(THREADS).invokeAll(Collections.nCopies(THREADS, sender))) {
            total += count.get();
        }
        return total;
    }

    /** Returns the rate from the first message to the last. The client holds at most 1,024 that are not acknowledged. */
    static double consume(ClientConfiguration configuration, String topic, int count) throws Exception {
        var arrivals = new ConcurrentHashMap<String, Double>();
        var consumer = PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(topic)
            .setSubscriptionExpressions(Map.of(topic, new FilterExpression()))
            .setMessageListener(message -> {
                arrivals.putIfAbsent(message.getMessageId().toString(), now());
                return ConsumeResult.SUCCESS;
            }).build();
        for (double giveUpAt = now() + PATIENCE_S; arrivals.size() < count; Thread.sleep(5)) {
            if (now() > giveUpAt) {
                throw new IllegalStateException("only " + arrivals.size() + " of " + count + " messages came");
            }
        }
        double rate = count / (now() - Collections.min(arrivals.values()));
        consumer.close();
        return rate;
    }

    static double now() {
        return System.nanoTime() / 1e9;
    }
}
