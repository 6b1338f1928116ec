import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.RequestCallback;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;

/** Request-reply. */
class Requests {
    static void syncRequest(Scene scene) throws Exception {
        respond(scene);
        for (String body : Scene.numbered("sku-", 3)) {
            Message reply = scene.producer().request(scene.message(body), Check.PATIENCE_MS);
            Check.equal("the reply", "price of " + body, Inbox.text(reply));
            Check.equal("its property", "EUR", reply.getUserProperty("currency"));
        }
    }

    static void asyncRequest(Scene scene) throws Exception {
        respond(scene);
        var reply = new CompletableFuture<Message>();
        scene.producer()
                .request(
                        scene.message("sku"),
                        new RequestCallback() {
                            @Override
                            public void onSuccess(Message message) {
                                if (message != null)
                                    reply.complete(
                                            message); // 5.x also calls this, with null, once the request is stored
                            }

                            @Override
                            public void onException(Throwable error) {
                                reply.completeExceptionally(error);
                            }
                        },
                        Check.PATIENCE_MS);
        Check.equal("the reply", "price of sku", Inbox.text(reply.get(Check.PATIENCE_MS, TimeUnit.MILLISECONDS)));
    }

    static void nobodyReplies(Scene scene) throws Exception {
        scene.createTopic(1);
        scene.send(scene.message("opens the connection"));
        Check.eventually(() -> {
            String error = Check.fails("a request", () -> scene.producer().request(scene.message("sku"), 3000));
            Check.that(error.contains("RequestTimeoutException"), "it timed out: " + error);
        });
    }

    private static void respond(Scene scene) throws Exception {
        scene.createTopic(2);
        var replier = scene.newProducer();
        var consumer = scene.pushConsumer(scene.name);
        consumer.subscribe(scene.name, "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (batch, context) -> {
            try {
                Message reply = MessageUtil.createReplyMessage(
                        batch.get(0), ("price of " + Inbox.text(batch.get(0))).getBytes());
                reply.putUserProperty("currency", "EUR");
                replier.send(reply);
            } catch (Exception error) {
                Main.report(scene.name, "failed", "the reply was not sent: " + error);
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
    }
}
