import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.PrintStream;
import java.util.List;
import org.apache.commons.cli.Options;
import org.apache.commons.cli.PosixParser;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.srvutil.ServerUtil;
import org.apache.rocketmq.tools.command.SubCommand;
import org.apache.rocketmq.tools.command.cluster.ClusterListSubCommand;
import org.apache.rocketmq.tools.command.consumer.ConsumerProgressSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicListSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicRouteSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicStatusSubCommand;
import org.apache.rocketmq.tools.command.topic.UpdateTopicSubCommand;

/** The commands of mqadmin, judged by what they print. */
@SuppressWarnings("deprecation")
class Mqadmin {
    private static final ThreadLocal<OutputStream> CAPTURE = new ThreadLocal<>();

    static void updateTopicInCluster(Scene scene) throws Exception {
        updateTopic(scene, "-c " + Scene.CLUSTER, 6, 6);
        updateTopic(scene, "-c " + Scene.CLUSTER, 3, 6);
        scene.expectWritableQueues(3);
    }

    static void updateTopicOnBroker(Scene scene) throws Exception {
        updateTopic(scene, "-b " + scene.master(), 2, 5);
        updateTopic(scene, "-b " + scene.master(), 7, 7);
    }

    static void topicList(Scene scene) throws Exception {
        scene.createTopic(1);
        Check.equal(
                "the topic's rows",
                1,
                rows(run(scene, new TopicListSubCommand(), ""), scene.name).size());
    }

    static void topicRoute(Scene scene) throws Exception {
        scene.createTopic(3);
        Check.eventually(() -> {
            String printed =
                    run(scene, new TopicRouteSubCommand(), "-t " + scene.name).replaceAll("[\\s\"]", "");
            for (String part : List.of("0:" + scene.master(), "readQueueNums:3", "writeQueueNums:3")) {
                Check.that(printed.contains(part), printed + " has " + part);
            }
        });
    }

    static void topicStatus(Scene scene) throws Exception {
        var queues = scene.createTopic(2);
        for (String body : Scene.numbered("m", 3)) scene.producer().send(scene.message(body), queues.get(1));
        Check.becomes("the queue's end", 3L, () -> scene.producer().maxOffset(queues.get(1)));
        var rows = rows(
                run(scene, new TopicStatusSubCommand(), "-t " + scene.name),
                queues.get(0).getBrokerName());
        Check.equal("each queue's id, start and end", List.of("0 0 0", "1 0 3"), columns(rows, 1, 4));
        Check.equal(
                "the columns, with a date and time only for the second",
                List.of(4, 6),
                List.of(rows.get(0).size(), rows.get(1).size()));
    }

    static void clusterList(Scene scene) throws Exception {
        Check.eventually(() -> expectClusterList(scene));
    }

    private static void expectClusterList(Scene scene) throws Exception {
        var rows = rows(run(scene, new ClusterListSubCommand(), ""), Scene.CLUSTER);
        Check.equal("the brokers", Integer.getInteger("brokers"), rows.size());
        Check.that(columns(rows, 2, 4).contains("0 " + scene.master()), rows + " has the master");
        // The command hides a failure to get a broker's statistics, and leaves this column empty.
        for (String version : columns(rows, 4, 5)) Check.that(version.matches("[A-Za-z].*"), rows + " has versions");
    }

    static void consumerProgress(Scene scene) throws Exception {
        MessageQueue queue = scene.createTopic(1).get(0);
        var consumer = scene.pushConsumer(scene.name);
        scene.consume(consumer).expect(scene.send(Scene.numbered("read", 5)));
        consumer.shutdown();
        scene.send(Scene.numbered("unread", 3));
        Check.becomes("the stored offset", 5L, () -> scene.storedOffsets(scene.name));
        Check.becomes("the queue's end", 8L, () -> scene.producer().maxOffset(queue));
        String printed = run(scene, new ConsumerProgressSubCommand(), "-g " + scene.name);
        // 4.9 cuts the topic's name to 32 characters.
        var rows = rows(printed.replaceAll("(?m)^" + scene.name.substring(0, 20) + "\\S*", "TOPIC"), "TOPIC");
        Check.equal("the queue, its end, the group's offset and the lag", List.of("0 8 5 3"), columns(rows, 2, 6));
        Check.that(printed.contains("Diff Total: 3"), printed + " has the total");
    }

    /** Returns a stream that gives `run` what its thread prints, and `others` the rest. */
    static PrintStream capturing(OutputStream others) {
        return new PrintStream(new OutputStream() {
            @Override
            public void write(int octet) throws IOException {
                (CAPTURE.get() == null ? others : CAPTURE.get()).write(octet);
            }
        });
    }

    /** One at a time, since a command names its client after the present millisecond. */
    static synchronized String run(Scene scene, SubCommand command, String arguments) throws Exception {
        Options options = command.buildCommandlineOptions(ServerUtil.buildCommandlineOptions(new Options()));
        var printed = new ByteArrayOutputStream();
        CAPTURE.set(printed);
        try {
            command.execute(new PosixParser().parse(options, arguments.split(" ")), options, scene.hook());
        } finally {
            CAPTURE.remove();
        }
        return printed.toString();
    }

    private static void updateTopic(Scene scene, String where, int write, int read) throws Exception {
        String printed =
                run(scene, new UpdateTopicSubCommand(), where + " -t " + scene.name + " -w " + write + " -r " + read);
        Check.that(printed.matches("(?s).*create topic to \\S+ success.*"), printed + " reports success");
        Check.becomes("the write and read queues", List.of(write, read), () -> {
            var route = scene.route(scene.name);
            return List.of(route.writeQueues(), route.readQueues());
        });
    }

    private static List<List<String>> rows(String printed, String firstWord) {
        return printed.lines()
                .map(line -> List.of(line.split("\\s+")))
                .filter(row -> row.get(0).equals(firstWord))
                .toList();
    }

    private static List<String> columns(List<List<String>> rows, int from, int to) {
        return rows.stream().map(row -> String.join(" ", row.subList(from, to))).toList();
    }
}
