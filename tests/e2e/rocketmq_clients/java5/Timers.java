import java.util.List;
import java.util.function.Consumer;
import org.apache.rocketmq.common.message.Message;

/** Only the 5.x client has these calls. */
class Timers {
    /** RocketMQ rounds a timer down to its precision. */
    private static final int PRECISION_MS = 100;

    static void delayInSeconds(Scene scene) throws Exception {
        waitsThreeSeconds(scene, message -> message.setDelayTimeSec(3));
    }

    static void delayInMilliseconds(Scene scene) throws Exception {
        waitsThreeSeconds(scene, message -> message.setDelayTimeMs(3000));
    }

    static void deliverAt(Scene scene) throws Exception {
        waitsThreeSeconds(scene, message -> message.setDeliverTimeMs(System.currentTimeMillis() + 3000));
    }

    static void timeInThePast(Scene scene) throws Exception {
        scene.createTopic(1);
        Message message = scene.message("overdue");
        message.setDeliverTimeMs(System.currentTimeMillis() - 60_000);
        scene.send(message);
        scene.consume().expect("overdue");
    }

    private static void waitsThreeSeconds(Scene scene, Consumer<Message> delay) throws Exception {
        scene.createTopic(1);
        Inbox inbox = scene.consume();
        scene.send(List.of("at once"));
        long startMs = System.currentTimeMillis();
        Message message = scene.message("timer");
        delay.accept(message);
        String id = scene.send(message).getMsgId();
        inbox.expect("at once", "timer");
        Check.that(inbox.firstSeenMs("timer") >= startMs + 3000 - PRECISION_MS, "the timer waited 3 s");
        Check.equal("its id", id, inbox.get("timer").getMsgId());
    }
}
