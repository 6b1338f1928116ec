// Scenarios in which the client does not look at the broker's answer.
//
// Usage: program NAME_SERVERS TOPIC SCENARIO.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

var scenarios = map[string]func(primitive.NsResolver, string){
	"fail-at-first":  failAtFirst,
	"commit-and-end": commitAndEnd,
	"administer":     administer,
	"send-on-cue":    sendOnCue,
}

// Fails each of ten messages once, and prints it when it comes again.
func failAtFirst(servers primitive.NsResolver, topic string) {
	reader := must(rocketmq.NewPushConsumer(consumer.WithNsResolver(servers), consumer.WithGroupName(topic),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset)))
	var lock sync.Mutex
	attempts := map[string]int{}
	handled := make(chan string, 100)
	check(reader.Subscribe(topic, consumer.MessageSelector{},
		func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			lock.Lock()
			defer lock.Unlock()
			body := string(messages[0].Body)
			attempts[body]++
			if attempts[body] == 1 {
				return consumer.ConsumeRetryLater, nil
			}
			if attempts[body] == 2 {
				handled <- body
			}
			return consumer.ConsumeSuccess, nil
		}))
	check(reader.Start())
	for count := 0; count < 10; count++ {
		select {
		case body := <-handled:
			check(json.NewEncoder(os.Stdout).Encode(body))
		case <-time.After(40 * time.Second):
			log.Fatalf("only %d of 10 messages were handled", count)
		}
	}
}

type committer struct{}

func (committer) ExecuteLocalTransaction(*primitive.Message) primitive.LocalTransactionState {
	return primitive.CommitMessageState
}

func (committer) CheckLocalTransaction(*primitive.MessageExt) primitive.LocalTransactionState {
	return primitive.UnknowState
}

func commitAndEnd(servers primitive.NsResolver, topic string) {
	sender := must(rocketmq.NewTransactionProducer(committer{}, producer.WithNsResolver(servers), producer.WithGroupName(topic)))
	check(sender.Start())
	must(sender.SendMessageInTransaction(context.Background(), primitive.NewMessage(topic, []byte("committed"))))
}

// Prints which of its requests the client reports as done.
func administer(servers primitive.NsResolver, topic string) {
	tool := must(admin.NewAdmin(admin.WithResolver(servers)))
	ctx := context.Background()
	address := servers.Resolve()[0]
	at := admin.WithBrokerAddrCreate(address)
	check(json.NewEncoder(os.Stdout).Encode(map[string]bool{
		"created":           tool.CreateTopic(ctx, at, admin.WithTopicCreate("new")) == nil,
		"created read-only": tool.CreateTopic(ctx, at, admin.WithTopicCreate("other"), admin.WithPerm(4)) == nil,
		"deleted":           tool.DeleteTopic(ctx, admin.WithTopicDelete(topic), admin.WithBrokerAddrDelete(address)) == nil,
	}))
}
