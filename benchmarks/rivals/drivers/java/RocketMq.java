import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** The names and the ports are those of peers/rocketmq_cluster.py. */
final class RocketMq implements Peer {
    private static final String NAME = "bench", CONTROLLER = "127.0.0.1:9878";
    private static final List<String> BROKERS = List.of("127.0.0.1:10911", "127.0.0.1:10921", "127.0.0.1:10931");
    private static final int QUEUES = 4, BATCH_BYTES = 512 << 10, BUFFER_BYTES = 4 << 20;
    private DefaultMQAdminExt admin;

    private DefaultMQAdminExt admin(String address) throws Exception {
        if (admin == null) {
            admin = new DefaultMQAdminExt(60_000);
            admin.setNamesrvAddr(address);
            admin.start();
        }
        return admin;
    }

    public void create(String address, List<String> topics, String kind) throws Exception {
        String type = Map.of("delayed", "DELAY", "transactional", "TRANSACTION").getOrDefault(kind, "NORMAL");
        int queues = topics.size() == 1 ? QUEUES : 1;
        List<TopicConfig> configs = new ArrayList<>();
        for (String topic : topics) {
            var config = new TopicConfig(topic, queues, queues);
            config.setAttributes(new HashMap<>(Map.of("+message.type", type)));
            configs.add(config);
        }
        // Retention is of the whole log, and in hours. With 0 it keeps only the file that is being written, of 1 GiB.
        var retention = new Properties();
        retention.put("fileReservedTime", kind.equals("plain") ? "0" : "72");
        for (String broker : BROKERS) admin(address).updateBrokerConfig(broker, retention);
        // A slave would copy the master's topics only every few seconds.
        for (String broker : kind.equals("failover") ? BROKERS : List.of(master(address))) {
            admin(address).createAndUpdateTopicConfigList(broker, configs);
        }
    }

    private String master(String address) throws Exception {
        var replicas = admin(address).getInSyncStateData(CONTROLLER, List.of(NAME)).getReplicasInfoTable().get(NAME);
        if (replicas.getInSyncReplicas().size() < 3) throw new IllegalStateException("a broker is not in sync");
        return replicas.getMasterAddress();
    }

    public int leader(String address, String topic) throws Exception {
        String master = master(address);
        var routed = admin.examineTopicRouteInfo(topic).getBrokerDatas().get(0).getBrokerAddrs();
        if (routed.size() < 3 || !master.equals(routed.get(0L))) throw new IllegalStateException("routes: " + routed);
        return BROKERS.indexOf(master);
    }

    public long stored(String address, List<String> topics) throws Exception {
        String master = master(address);
        long count = 0;
        for (String topic : topics) {
            for (var queue : admin.examineTopicStats(master, topic).getOffsetTable().values()) count += queue.getMaxOffset();
        }
        return count;
    }

    /** Deleting would free nothing, since all topics share the log. */
    public void delete(String address, String topic) {}

    public Client connect(String address, Mode mode) throws Exception {
        var producer = new TransactionMQProducer(NAME);
        producer.setNamesrvAddr(address);
        producer.setInstanceName(UUID.randomUUID().toString()); // or clients would share one connection
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        producer.setSendMsgTimeout(mode == Mode.FAILOVER ? 500 : 60_000);
        if (mode == Mode.FAILOVER) producer.setPollNameServerInterval(50); // by default, 30 s
        producer.setTransactionListener(new TransactionListener() {
            public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
                return LocalTransactionState.COMMIT_MESSAGE;
            }

            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                return LocalTransactionState.COMMIT_MESSAGE;
            }
        });
        producer.start();
        return new Connection(producer, mode == Mode.SPREAD ? 1 : QUEUES);
    }

    /** Any other status means that the flush or the slave timed out. */
    private static final class Stored extends CompletableFuture<SendResult> implements SendCallback {
        public void onSuccess(SendResult result) {
            if (result.getSendStatus() == SendStatus.SEND_OK) complete(result);
            else onException(new IllegalStateException(result.toString()));
        }

        public void onException(Throwable error) {
            completeExceptionally(error);
        }
    }

    private static final class Batch {
        final List<Message> messages = new ArrayList<>();
        int bytes;
    }

    private static final class Connection extends Client {
        private final TransactionMQProducer producer;
        private final int queues;
        private final Map<MessageQueue, Batch> batches = new HashMap<>();
        private int turn, bufferedBytes;

        Connection(TransactionMQProducer producer, int queues) {
            this.producer = producer;
            this.queues = queues;
        }

        private static Message message(Item item) {
            var message = new Message(item.topic(), item.tag(), item.key(), item.body());
            if (item.dueMs() != 0) message.setDeliverTimeMs(item.dueMs());
            return message;
        }

        CompletableFuture<?> send(Item item) throws Exception {
            var stored = new Stored();
            producer.send(message(item), stored);
            return stored;
        }

        /** Messages go as batches, one to a queue, but for timers, which a batch cannot hold. */
        @Override
        void put(Item item) throws Exception {
            if (item.dueMs() != 0) {
                super.put(item);
                return;
            }
            int number = Math.floorMod(item.key() == null ? turn : item.key().hashCode(), queues);
            var queue = new MessageQueue(item.topic(), NAME, number);
            Batch batch = batches.computeIfAbsent(queue, unused -> new Batch());
            batch.messages.add(message(item));
            batch.bytes += item.body().length;
            bufferedBytes += item.body().length;
            // The broker adds about as much again to a small message, and the whole must stay under 4 MiB.
            if (batch.bytes >= BATCH_BYTES) sendBatch(queue);
            if (bufferedBytes >= BUFFER_BYTES) sendBatches();
        }

        private void sendBatch(MessageQueue queue) throws Exception {
            Batch batch = batches.remove(queue);
            bufferedBytes -= batch.bytes;
            turn++;
            pipeline(batch.bytes, () -> {
                var stored = new Stored();
                producer.send(batch.messages, queue, stored);
                return stored;
            });
        }

        private void sendBatches() throws Exception {
            for (MessageQueue queue : List.copyOf(batches.keySet())) sendBatch(queue);
        }

        @Override
        void flush() throws Exception {
            sendBatches();
            super.flush();
        }

        void commit(Item item) throws Exception {
            SendResult result = producer.sendMessageInTransaction(message(item), null);
            if (result.getSendStatus() != SendStatus.SEND_OK) throw new IllegalStateException(result.toString());
        }

        Reader subscribe(String topic) throws Exception {
            var consumer = new DefaultLitePullConsumer(topic);
            consumer.setNamesrvAddr(producer.getNamesrvAddr());
            consumer.setInstanceName(UUID.randomUUID().toString());
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            consumer.setAutoCommit(false);
            consumer.setPullBatchSize(1024);
            consumer.setPullThresholdForAll(1_000_000);
            consumer.setPullThresholdForQueue(250_000);
            consumer.setConsumeMaxSpan(250_000);
            consumer.start();
            var queues = new HashSet<>(consumer.fetchMessageQueues(topic));
            consumer.assign(queues);
            return new Reader() {
                public long poll() {
                    long bytes = 0;
                    for (MessageExt message : consumer.poll(5)) bytes += message.getBody().length;
                    return bytes;
                }

                public void settle() {
                    consumer.commit(queues, true);
                }

                public void close() {
                    consumer.shutdown();
                }
            };
        }

        public void close() {
            producer.shutdown();
        }
    }
}
