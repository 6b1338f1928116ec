import java.util.List;
import java.util.Set;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

class Routes {
    private static final int NOT_SUPPORTED = 3;
    private static final int NO_SUCH_TOPIC = 17;

    static void routeAndCluster(Scene scene) throws Exception {
        String name = scene.createTopic(3).get(0).getBrokerName();
        Check.eventually(() -> expectRouteAndCluster(scene, name));
    }

    private static void expectRouteAndCluster(Scene scene, String name) throws Exception {
        var route = scene.admin().examineTopicRouteInfo(scene.name);
        var readable = route.getQueueDatas().stream().filter(each -> each.getReadQueueNums() > 0).toList();
        Check.equal("the broker groups with queues to read", 1, readable.size());
        var group = route.getBrokerDatas().stream()
                .filter(each -> each.getBrokerName().equals(name))
                .findAny()
                .orElseThrow();
        Check.equal("the cluster", Scene.CLUSTER, group.getCluster());
        Check.equal(
                "the brokers",
                Integer.getInteger("brokers"),
                Set.copyOf(group.getBrokerAddrs().values()).size());
        Check.equal("broker 0", scene.master(), group.getBrokerAddrs().get(0L));
        Check.equal("the permission to read and write", 6, readable.get(0).getPerm());
        scene.expectWritableQueues(3);

        var cluster = scene.admin().examineBrokerClusterInfo();
        Check.equal(
                "the cluster's groups",
                Set.of(group.getBrokerName()),
                cluster.getClusterAddrTable().get(Scene.CLUSTER));
        Check.equal(
                "their brokers",
                group.getBrokerAddrs(),
                cluster.getBrokerAddrTable().get(group.getBrokerName()).getBrokerAddrs());
    }

    static void unknownTopic(Scene scene) throws Exception {
        Check.refused("the route of an unknown topic", () -> scene.route(scene.name), NO_SUCH_TOPIC);
    }

    static void firstSendCreatesTopic(Scene scene) throws Exception {
        scene.send(List.of("first"));
        Check.becomes("the new topic's queues", 4, () -> scene.route(scene.name).writeQueues());
        scene.consume().expect("first");
    }

    static void unsupportedRequest(Scene scene) throws Exception {
        var instance = MQClientManager.getInstance().getOrCreateMQClientInstance(scene.producer());
        var remoting = instance.getMQClientAPIImpl().getRemotingClient();
        // A null address means the name server.
        for (String address : new String[] {scene.master(), null}) {
            var request = RemotingCommand.createRequestCommand(31999, null);
            var response = remoting.invokeSync(address, request, Check.PATIENCE_MS);
            Check.equal("the response code", NOT_SUPPORTED, response.getCode());
        }
        scene.createTopic(1);
        Check.equal(
                "the offset of a send on the same connection",
                0L,
                scene.send(scene.message("after")).getQueueOffset());
    }
}
