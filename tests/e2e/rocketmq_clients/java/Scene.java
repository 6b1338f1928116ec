import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.SerializeType;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.apache.rocketmq.tools.command.CommandUtil;

/** One run of a scenario. Its topic and its groups are called `name`, and each of its clients has its own connections. */
class Scene {
    static final String CLUSTER = "DefaultCluster";
    private static final Map<Boolean, DefaultMQAdminExt> ADMINS = new ConcurrentHashMap<>();
    private static final AtomicInteger CLIENTS = new AtomicInteger();

    final String name;
    private final boolean binaryHeaders;
    private final List<Runnable> stops = new ArrayList<>();
    private final Semaphore permission = new Semaphore(0);
    private DefaultMQProducer producer;
    /** Signs the requests of the clients that are made from now on, unless it is null. */
    SessionCredentials keys = keysOf("admin");

    Scene(String name, boolean binaryHeaders) {
        this.name = name;
        this.binaryHeaders = binaryHeaders;
    }

    static SessionCredentials keysOf(String user) {
        String secret = System.getenv("SECRET_OF_" + user);
        return secret == null ? null : new SessionCredentials(user, secret);
    }

    static List<String> numbered(String prefix, int count) {
        return IntStream.range(0, count).mapToObj(number -> prefix + number).toList();
    }

    /** Tells the test `text`, and waits until it has done its part. */
    void meet(String text) throws InterruptedException {
        Main.report(name, "met", text);
        permission.acquire();
    }

    void goOn() {
        permission.release();
    }

    void atEnd(Runnable stop) {
        stops.add(stop);
    }

    void stopClients() {
        stops.forEach(Runnable::run);
    }

    /** The property rocketmq.serialize.type would choose one kind of header for the whole JVM. */
    RPCHook hook() {
        return hook(binaryHeaders);
    }

    private RPCHook hook(boolean binary) {
        RPCHook signer = keys == null ? null : new AclClientRPCHook(keys);
        return new RPCHook() {
            @Override
            public void doBeforeRequest(String address, RemotingCommand request) {
                request.setSerializeTypeCurrentRPC(binary ? SerializeType.ROCKETMQ : SerializeType.JSON);
                if (signer != null) signer.doBeforeRequest(address, request);
            }

            @Override
            public void doAfterResponse(String address, RemotingCommand request, RemotingCommand response) {}
        };
    }

    private static <T extends ClientConfig> T configured(T client) {
        client.setInstanceName("client" + CLIENTS.incrementAndGet());
        client.setMqClientApiTimeout(Check.PATIENCE_MS);
        return client;
    }

    /** Shared between scenarios, so ask for it before changing `keys`. */
    DefaultMQAdminExt admin() throws Exception {
        // RocketMQ 5.5.1 miscomputes the signature of a binary header with an empty field, as in creating a topic.
        boolean binary = binaryHeaders && keysOf("admin") == null;
        synchronized (ADMINS) {
            if (!ADMINS.containsKey(binary)) {
                var admin = configured(new DefaultMQAdminExt(hook(binary), Check.PATIENCE_MS));
                admin.start();
                // Others would wait only 3 s for the scenario that opens its connection.
                Check.becomes("a name server answers", true, () -> admin.examineBrokerClusterInfo() != null);
                ADMINS.put(binary, admin);
            }
            return ADMINS.get(binary);
        }
    }

    String master() throws Exception {
        return CommandUtil.fetchMasterAddrByClusterName(admin(), CLUSTER)
                .iterator()
                .next();
    }

    /** Creates the scene's topic, and returns its queues in order. */
    List<MessageQueue> createTopic(int queues) throws Exception {
        return createTopic(name, queues);
    }

    List<MessageQueue> createTopic(String topic, int queues) throws Exception {
        admin().createAndUpdateTopicConfig(master(), new TopicConfig(topic, queues, queues, 6));
        Check.becomes("the queues in the route", queues, () -> route(topic).writeQueues());
        String broker = route(topic).broker();
        return IntStream.range(0, queues)
                .mapToObj(id -> new MessageQueue(topic, broker, id))
                .toList();
    }

    record Route(String broker, int readQueues, int writeQueues) {}

    Route route(String topic) throws Exception {
        var queues = admin().examineTopicRouteInfo(topic).getQueueDatas().get(0);
        return new Route(queues.getBrokerName(), queues.getReadQueueNums(), queues.getWriteQueueNums());
    }

    /** A selector that picks by remainder depends on this. mqcluster lists the queues twice, under two broker names. */
    void expectWritableQueues(int count) throws Exception {
        var queues = producer().fetchPublishMessageQueues(name);
        Check.that(!queues.isEmpty() && queues.size() % count == 0, queues + " repeats " + count + " queues");
        for (int i = 0; i < queues.size(); i++)
            Check.equal("entry " + i + " of " + queues, i % count, queues.get(i).getQueueId());
    }

    <T extends DefaultMQProducer> T start(T fresh) throws Exception {
        configured(fresh).setSendMsgTimeout(Check.PATIENCE_MS);
        fresh.start();
        atEnd(fresh::shutdown);
        awaitFirstPoll(fresh);
        return fresh;
    }

    /**
     * A new client connects and asks for routes in the background. A call that needs a route meanwhile waits for that
     * for a fixed 3 s, and then fails. This takes the same locks, until it gets through or is refused.
     */
    void awaitFirstPoll(ClientConfig started) throws Exception {
        var instance = MQClientManager.getInstance().getOrCreateMQClientInstance(started);
        instance.getMQAdminImpl().setTimeoutMillis(Check.PATIENCE_MS);
        Check.becomes("a route was asked for without a long wait", true, () -> {
            long startMs = System.currentTimeMillis();
            // A producer that knows the route does not introduce itself before a request, as RocketMQ needs.
            instance.updateTopicRouteInfoFromNameServer(started instanceof DefaultMQProducer ? name + "-none" : name);
            return System.currentTimeMillis() - startMs < 2000;
        });
    }

    DefaultMQProducer newProducer() throws Exception {
        return start(new DefaultMQProducer(name, hook()));
    }

    DefaultMQProducer producer() throws Exception {
        return producer == null ? producer = newProducer() : producer;
    }

    Message message(String body) {
        return new Message(name, body.getBytes(StandardCharsets.UTF_8));
    }

    SendResult send(Message message) throws Exception {
        SendResult result = producer().send(message);
        Check.equal("the send's status", SendStatus.SEND_OK, result.getSendStatus());
        return result;
    }

    List<String> send(List<String> bodies) throws Exception {
        for (String body : bodies) send(message(body));
        return bodies;
    }

    /** Returns a push consumer that has not subscribed or started. */
    DefaultMQPushConsumer pushConsumer(String group) {
        var consumer = configured(new DefaultMQPushConsumer(group, hook(), new AllocateMessageQueueAveragely()));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setConsumeThreadMin(2);
        consumer.setAwaitTerminationMillisWhenShutdown(Check.PATIENCE_MS);
        atEnd(consumer::shutdown);
        return consumer;
    }

    /** Starts a consumer that has subscribed. */
    Inbox listen(DefaultMQPushConsumer consumer) throws Exception {
        var inbox = new Inbox();
        consumer.registerMessageListener(inbox);
        consumer.start();
        return inbox;
    }

    /** Starts a consumer of the scene's whole topic. */
    Inbox consume(DefaultMQPushConsumer consumer) throws Exception {
        consumer.subscribe(name, "*");
        return listen(consumer);
    }

    Inbox consume() throws Exception {
        return consume(pushConsumer(name));
    }

    /** Returns a lite-pull consumer that has not started, and that commits only when told to. */
    DefaultLitePullConsumer liteConsumer() {
        var consumer = configured(new DefaultLitePullConsumer(name, hook()));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAutoCommit(false);
        consumer.setPullThreadNums(4);
        atEnd(consumer::shutdown);
        return consumer;
    }

    /** This older consumer makes one request a call, and hands over the broker's errors. */
    @SuppressWarnings("deprecation")
    DefaultMQPullConsumer pullConsumer(String group) throws Exception {
        var consumer = configured(new DefaultMQPullConsumer(group, hook()));
        consumer.setConsumerPullTimeoutMillis(Check.PATIENCE_MS);
        consumer.start();
        atEnd(consumer::shutdown);
        awaitFirstPoll(consumer);
        return consumer;
    }

    /** Returns the sum of the offsets that the broker has stored for a group on the scene's topic. */
    long storedOffsets(String group) throws Exception {
        var offsets = admin().examineConsumeStats(group).getOffsetTable();
        return offsets.entrySet().stream()
                .filter(entry -> entry.getKey().getTopic().equals(name))
                .mapToLong(entry -> entry.getValue().getConsumerOffset())
                .sum();
    }
}
