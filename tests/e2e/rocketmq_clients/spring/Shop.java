package shop;

import java.util.List;
import java.util.Set;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;
import org.springframework.stereotype.Component;

/** A Spring Boot application that sends orders, and prints each that its listener handles. Its argument is how many. */
@SpringBootApplication
public class Shop {
    private static final String PAID = "spring:paid";
    private static final long PATIENCE_MS = 40_000;
    private static final BlockingQueue<Order> HANDLED = new LinkedBlockingQueue<>();

    public static class Order {
        public String name;
    }

    /** It fails the order named "retried" once. */
    @Component
    @RocketMQMessageListener(topic = "spring", consumerGroup = "spring", selectorExpression = "paid")
    public static class Listener implements RocketMQListener<Order> {
        private final Set<String> seen = ConcurrentHashMap.newKeySet();

        @Override
        public void onMessage(Order order) {
            if (seen.add(order.name) && order.name.equals("retried")) throw new IllegalStateException("not yet");
            HANDLED.add(order);
        }
    }

    /** It leaves each transaction to the back-check. */
    @RocketMQTransactionListener
    public static class Checker implements RocketMQLocalTransactionListener {
        @Override
        public RocketMQLocalTransactionState executeLocalTransaction(Message message, Object argument) {
            return RocketMQLocalTransactionState.UNKNOWN;
        }

        @Override
        public RocketMQLocalTransactionState checkLocalTransaction(Message message) {
            return RocketMQLocalTransactionState.COMMIT;
        }
    }

    private static Message<Order> order(String name) {
        var order = new Order();
        order.name = name;
        return MessageBuilder.withPayload(order).setHeader("KEYS", "o-1").setHeader("region", "eu").build();
    }

    public static void main(String[] arguments) throws InterruptedException {
        var template = SpringApplication.run(Shop.class).getBean(RocketMQTemplate.class);
        template.syncSend(PAID, order("retried"));
        template.sendMessageInTransaction(PAID, order("checked"), null);
        template.syncSend(PAID, order("delayed"), PATIENCE_MS, 1);
        template.syncSend("spring:created", order("filtered out"));
        template.syncSend(PAID, List.of(order("batch 1"), order("batch 2")));
        template.syncSendOrderly(PAID, order("orderly"), "o-1");
        for (int count = Integer.parseInt(arguments[0]); count > 0; count--) {
            System.out.println("handled " + HANDLED.take().name);
        }
        Runtime.getRuntime().halt(0); // the client's threads would keep the JVM running
    }
}
