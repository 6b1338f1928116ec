package main

import (
	"bufio"
	"context"
	"fmt"
	"os"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// Sends twenty messages for each line on stdin, and then prints "sent". Its retries take the queues in turn, so it
// needs as many as the topic has queues.
func sendOnCue(servers primitive.NsResolver, topic string) {
	sender := must(rocketmq.NewProducer(producer.WithNsResolver(servers), producer.WithGroupName(topic), producer.WithRetry(4)))
	check(sender.Start())
	for cues := bufio.NewScanner(os.Stdin); cues.Scan(); fmt.Println("sent") {
		for count := 0; count < 20; count++ {
			checkSent(sender.SendSync(context.Background(), primitive.NewMessage(topic, []byte(cues.Text()))))
		}
	}
}
