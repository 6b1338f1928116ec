import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.MessageProperties;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;

/** A topic is a quorum queue, led by the node that declared it. */
final class RabbitMq implements Peer {
    private static final int PREFETCH = 2000, ACK_EVERY = 250;

    private static Channel open(String address) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri("amqp://" + address);
        factory.setAutomaticRecoveryEnabled(false);
        return factory.newConnection().createChannel();
    }

    public void create(String address, List<String> topics, String kind) throws Exception {
        Channel channel = open(address);
        try (var connection = channel.getConnection()) {
            var arguments = new HashMap<String, Object>(Map.of("x-queue-type", "quorum", "x-queue-leader-locator", "client-local"));
            if (kind.equals("plain")) arguments.put("x-max-length-bytes", RETENTION_BYTES);
            for (String topic : topics) channel.queueDeclare(topic, true, false, false, arguments);
        }
    }

    /** AMQP tells nothing of replicas, so the cluster is checked with RabbitMQ's own command. */
    public int leader(String address, String topic) {
        return 0;
    }

    public long stored(String address, List<String> topics) throws Exception {
        Channel channel = open(address);
        try (var connection = channel.getConnection()) {
            long count = 0;
            for (String topic : topics) count += channel.messageCount(topic);
            return count;
        }
    }

    public void delete(String address, String topic) throws Exception {
        Channel channel = open(address);
        try (var connection = channel.getConnection()) {
            channel.queueDelete(topic);
        }
    }

    public Client connect(String address, Mode mode) throws Exception {
        return new Connection(address, mode);
    }

    private static final class Connection extends Client {
        private final String address;
        private final Mode mode;
        private Channel channel;
        private final ConcurrentSkipListMap<Long, CompletableFuture<Object>> unconfirmed = new ConcurrentSkipListMap<>();

        Connection(String address, Mode mode) throws Exception {
            this.address = address;
            this.mode = mode;
            use(open(address));
        }

        private void use(Channel opened) throws Exception {
            channel = opened;
            if (mode == Mode.TRANSACTIONAL) channel.txSelect();
            else channel.confirmSelect();
            channel.addConfirmListener((tag, all) -> confirm(tag, all, true), (tag, all) -> confirm(tag, all, false));
        }

        private void confirm(long tag, boolean all, boolean stored) {
            var confirmed = unconfirmed.subMap(all ? 0 : tag, true, tag, true);
            for (var entry = confirmed.pollFirstEntry(); entry != null; entry = confirmed.pollFirstEntry()) {
                if (stored) entry.getValue().complete(null);
                else entry.getValue().completeExceptionally(new IllegalStateException("the broker refused a message"));
            }
        }

        private void publish(Item item) throws Exception {
            AMQP.BasicProperties properties = MessageProperties.MINIMAL_PERSISTENT_BASIC;
            if (item.key() != null || item.tag() != null) {
                properties = properties.builder().correlationId(item.key()).type(item.tag()).build();
            }
            channel.basicPublish("", item.topic(), properties, item.body());
        }

        synchronized CompletableFuture<?> send(Item item) throws Exception {
            // A channel waits a minute on a frozen leader. A new one looks the leader up again.
            if (mode == Mode.FAILOVER && !unconfirmed.isEmpty()) {
                channel.clearConfirmListeners();
                unconfirmed.clear();
                use(channel.getConnection().createChannel());
            }
            var stored = new CompletableFuture<>();
            unconfirmed.put(channel.getNextPublishSeqNo(), stored);
            publish(item);
            return mode == Mode.FAILOVER ? stored.orTimeout(500, TimeUnit.MILLISECONDS) : stored;
        }

        void commit(Item item) throws Exception {
            publish(item);
            channel.txCommit();
        }

        Reader subscribe(String topic) throws Exception {
            Channel reading = open(address);
            AtomicLong bytes = new AtomicLong(), last = new AtomicLong();
            reading.basicQos(PREFETCH);
            reading.basicConsume(topic, false, (consumer, delivery) -> {
                last.set(delivery.getEnvelope().getDeliveryTag());
                if (last.get() % ACK_EVERY == 0) reading.basicAck(last.get(), true);
                bytes.addAndGet(delivery.getBody().length);
            }, consumer -> {});
            return new Reader() {
                public long poll() throws Exception {
                    Thread.sleep(1);
                    return bytes.getAndSet(0);
                }

                public void settle() throws Exception {
                    if (last.get() % ACK_EVERY != 0) reading.basicAck(last.get(), true);
                    reading.messageCount(topic);
                }

                public void close() {
                    reading.getConnection().abort(1000);
                }
            };
        }

        public void close() {
            channel.getConnection().abort(1000);
        }
    }
}
