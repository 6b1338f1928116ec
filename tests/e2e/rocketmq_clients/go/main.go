// Sends to a topic with Apache's Go client, then consumes the topic and prints each message as a line of JSON.
//
// Usage: program NAME_SERVERS TOPIC COUNT. It ends after COUNT messages. For the other scenarios, see refusals.go.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"strconv"
	"strings"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func checkSent(result *primitive.SendResult, err error) {
	if must(result, err).Status != primitive.SendOK {
		log.Fatalf("the send gave %v", result)
	}
}

func send(servers primitive.NsResolver, topic string) {
	sender := must(rocketmq.NewProducer(producer.WithNsResolver(servers), producer.WithGroupName(topic), producer.WithInstanceName("sender")))
	check(sender.Start())
	message := func(body string) *primitive.Message {
		made := primitive.NewMessage(topic, []byte(body)).WithTag("paid").WithKeys([]string{"o-1", "顾客-7"})
		made.WithProperty("region", "eu")
		return made
	}
	ctx := context.Background()
	checkSent(sender.SendSync(ctx, message("sync")))
	checkSent(sender.SendSync(ctx, message(strings.Repeat("squeeze me ", 1000))))
	checkSent(sender.SendSync(ctx, message("batch 1"), message("batch 2")))
	checkSent(sender.SendSync(ctx, message("delayed").WithDelayTimeLevel(1)))
	checkSent(sender.SendSync(ctx, message("filtered out").WithTag("created")))
	check(sender.SendOneWay(ctx, message("one-way")))
	done := make(chan struct{})
	check(sender.SendAsync(ctx, func(_ context.Context, result *primitive.SendResult, err error) {
		checkSent(result, err)
		close(done)
	}, message("async")))
	<-done
}

func consume(servers primitive.NsResolver, topic string, count int) {
	reader := must(rocketmq.NewPushConsumer(consumer.WithNsResolver(servers), consumer.WithGroupName(topic),
		consumer.WithInstance("reader"), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset)))
	arrived := make(chan *primitive.MessageExt)
	check(reader.Subscribe(topic, consumer.MessageSelector{Type: consumer.TAG, Expression: "paid"},
		func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			for _, message := range messages {
				arrived <- message
			}
			return consumer.ConsumeSuccess, nil
		}))
	check(reader.Start())
	for ; count > 0; count-- {
		got := <-arrived
		check(json.NewEncoder(os.Stdout).Encode([]any{string(got.Body), got.GetTags(), strings.Fields(got.GetKeys()), got.GetProperty("region")}))
	}
}

func main() {
	servers, topic := primitive.NewPassthroughResolver(strings.Split(os.Args[1], ";")), os.Args[2]
	if scenario, found := scenarios[os.Args[3]]; found {
		scenario(servers, topic)
		return
	}
	send(servers, topic)
	consume(servers, topic, must(strconv.Atoi(os.Args[3])))
}
