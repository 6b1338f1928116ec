import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A topic has one partition: each further one is another file to sync, and few cores gain nothing from it. */
final class Kafka implements Peer {
    private Admin admin;

    private static Map<String, Object> settings(String address) {
        return new HashMap<>(Map.of("bootstrap.servers", address, "enable.metrics.push", false, "retry.backoff.ms", 10));
    }

    private Admin admin(String address) {
        if (admin == null) admin = Admin.create(settings(address));
        return admin;
    }

    public void create(String address, List<String> topics, String kind) throws Exception {
        Map<String, String> config = new HashMap<>();
        if (kind.startsWith("unsynced")) config.put("flush.messages", "" + Long.MAX_VALUE);
        if (kind.endsWith("plain")) {
            config.putAll(Map.of("retention.bytes", "" + RETENTION_BYTES, "segment.bytes", "" + RETENTION_BYTES / 4));
        }
        admin(address).createTopics(topics.stream().map(name -> new NewTopic(name, 1, (short) 3).configs(config)).toList())
            .all().get();
    }

    public int leader(String address, String topic) throws Exception {
        var partition = admin(address).describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions().get(0);
        if (partition.isr().size() < 3) throw new IllegalStateException("in sync: " + partition.isr());
        return partition.leader().id();
    }

    public long stored(String address, List<String> topics) throws Exception {
        Map<TopicPartition, OffsetSpec> ends = new HashMap<>();
        for (String topic : topics) ends.put(new TopicPartition(topic, 0), OffsetSpec.latest());
        return admin(address).listOffsets(ends).all().get().values().stream().mapToLong(end -> end.offset()).sum();
    }

    public void delete(String address, String topic) throws Exception {
        admin(address).deleteTopics(List.of(topic)).all().get();
    }

    public Client connect(String address, Mode mode) {
        Map<String, Object> settings = settings(address);
        settings.putAll(Map.of("acks", "all", "enable.idempotence", true));
        settings.putAll(switch (mode) {
            case PIPELINED -> Map.of("linger.ms", 5, "batch.size", 1_000_000, "buffer.memory", 64 << 20);
            case SPREAD -> Map.of("linger.ms", 100, "buffer.memory", 64 << 20, "max.request.size", 16 << 20);
            case AWAITED -> Map.of("linger.ms", 0);
            case TRANSACTIONAL -> Map.of("linger.ms", 0, "transactional.id", UUID.randomUUID().toString());
            case FAILOVER -> Map.of("linger.ms", 0, "request.timeout.ms", 500, "retry.backoff.max.ms", 50,
                "reconnect.backoff.max.ms", 50, "socket.connection.setup.timeout.ms", 500);
        });
        var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        if (mode == Mode.TRANSACTIONAL) producer.initTransactions();
        return new Connection(address, producer);
    }

    private static final class Connection extends Client {
        private final String address;
        private final KafkaProducer<byte[], byte[]> producer;
        private final Callback noteFailure = (metadata, error) -> {
            if (error != null) failure = error;
        };

        Connection(String address, KafkaProducer<byte[], byte[]> producer) {
            this.address = address;
            this.producer = producer;
        }

        private static ProducerRecord<byte[], byte[]> record(Item item) {
            var record = new ProducerRecord<>(item.topic(), item.key() == null ? null : item.key().getBytes(UTF_8), item.body());
            if (item.tag() != null) record.headers().add("tag", item.tag().getBytes(UTF_8));
            return record;
        }

        CompletableFuture<?> send(Item item) {
            var stored = new CompletableFuture<>();
            producer.send(record(item), (metadata, error) -> {
                if (error == null) stored.complete(metadata);
                else stored.completeExceptionally(error);
            });
            return stored;
        }

        @Override
        void put(Item item) {
            producer.send(record(item), noteFailure);
        }

        @Override
        void flush() throws Exception {
            producer.flush();
            super.flush();
        }

        void commit(Item item) {
            producer.beginTransaction();
            producer.send(record(item));
            producer.commitTransaction();
        }

        Reader subscribe(String topic) {
            Map<String, Object> settings = settings(address);
            settings.putAll(Map.of("group.id", topic, "auto.offset.reset", "earliest", "enable.auto.commit", false,
                "max.poll.records", 20_000, "max.partition.fetch.bytes", 4 << 20, "receive.buffer.bytes", -1));
            var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
            consumer.subscribe(List.of(topic));
            return new Reader() {
                public long poll() {
                    long bytes = 0;
                    for (var record : consumer.poll(Duration.ofMillis(5))) bytes += record.value().length;
                    if (bytes > 0) consumer.commitAsync();
                    return bytes;
                }

                public void settle() {
                    consumer.commitSync();
                }

                public void close() {
                    consumer.close(CloseOptions.timeout(Duration.ofMillis(100)));
                }
            };
        }

        public void close() {
            producer.close(Duration.ZERO);
        }
    }
}
