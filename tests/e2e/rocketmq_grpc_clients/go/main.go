// Makes the calls of RocketMQ's Go client that lines on stdin ask for. clients.py describes the lines.
package main

import (
	"bufio"
	"context"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	rocketmq "github.com/apache/rocketmq-clients/golang/v5"
	"github.com/apache/rocketmq-clients/golang/v5/credentials"
)

var (
	background = context.Background()
	producers  = map[string]rocketmq.Producer{}
	consumers  = map[string]rocketmq.SimpleConsumer{}
	received   = map[string]*rocketmq.MessageView{}
	pushed     = map[string]chan *rocketmq.MessageView{}
	attempts   = map[string]int{}
	listening  sync.Mutex
)

func main() {
	rocketmq.EnableSsl = false
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		name, query, _ := strings.Cut(lines.Text(), " ")
		fields, _ := url.ParseQuery(query)
		if result, err := call(name, fields); err != nil {
			say("error", url.Values{"text": {err.Error()}})
		} else {
			say("ok", result)
		}
	}
}

func call(name string, fields url.Values) (result url.Values, err error) {
	topic, group := fields.Get("topic"), fields.Get("group")
	config := &rocketmq.Config{Endpoint: os.Args[1], ConsumerGroup: group, Credentials: &credentials.SessionCredentials{}}
	invisible := time.Duration(number(fields.Get("invisible_s"))) * time.Second
	switch name {
	case "start_producer":
		checker := rocketmq.WithTransactionChecker(&rocketmq.TransactionChecker{Check: check})
		if producers[topic], err = rocketmq.NewProducer(config, rocketmq.WithTopics(topic), checker); err == nil {
			err = producers[topic].Start()
		}
	case "send":
		return send(producers[topic], fields)
	case "recall":
		id, err := producers[topic].Recall(background, topic, fields.Get("handle"))
		return url.Values{"id": {id}}, err
	case "start_simple":
		consumers[group], err = rocketmq.NewSimpleConsumer(config,
			rocketmq.WithSimpleAwaitDuration(5*time.Second), rocketmq.WithSimpleSubscriptionExpressions(subscription(fields)))
		if err == nil {
			err = consumers[group].Start()
		}
	case "start_push":
		seen := make(chan *rocketmq.MessageView, 1000)
		pushed[group] = seen
		listener := &rocketmq.FuncMessageListener{Consume: func(message *rocketmq.MessageView) rocketmq.ConsumerResult {
			seen <- message
			return listen(message)
		}}
		consumer, err := rocketmq.NewPushConsumer(config, rocketmq.WithPushAwaitDuration(5*time.Second),
			rocketmq.WithPushSubscriptionExpressions(subscription(fields)), rocketmq.WithPushMessageListener(listener))
		if err == nil {
			err = consumer.Start()
		}
		return nil, err
	case "receive":
		messages, err := consumers[group].Receive(background, 16, invisible)
		for _, message := range messages {
			received[group+message.GetMessageId()] = message
			show(message)
		}
		if err != nil && !strings.Contains(err.Error(), "MESSAGE_NOT_FOUND") {
			return nil, err
		}
	case "ack":
		err = consumers[group].Ack(background, received[group+fields.Get("id")])
	case "hide":
		err = consumers[group].ChangeInvisibleDuration(received[group+fields.Get("id")], invisible)
	case "take_pushed":
		time.Sleep(50 * time.Millisecond)
		for len(pushed[group]) > 0 {
			show(<-pushed[group])
		}
	}
	return nil, err
}

func send(producer rocketmq.Producer, fields url.Values) (url.Values, error) {
	message := &rocketmq.Message{}
	for name := range fields {
		switch value := fields.Get(name); name {
		case "topic":
			message.Topic = value
		case "body":
			message.Body = []byte(value)
		case "tag":
			message.SetTag(value)
		case "key":
			message.SetKeys(value)
		case "order":
			message.SetMessageGroup(value)
		case "due_s":
			message.SetDelayTimestamp(time.Unix(int64(number(value)), 0))
		case "transaction":
		default:
			message.AddProperty(name, value)
		}
	}
	var receipts []*rocketmq.SendReceipt
	var err error
	if ending := fields.Get("transaction"); ending == "" {
		receipts, err = producer.Send(background, message)
	} else {
		transaction := producer.BeginTransaction()
		receipts, err = producer.SendWithTransaction(background, message, transaction)
		if err == nil && ending == "commit" {
			err = transaction.Commit()
		} else if err == nil && ending == "rollback" {
			err = transaction.RollBack()
		}
	}
	if err != nil {
		return nil, err
	}
	return url.Values{"id": {receipts[0].MessageID}, "handle": {receipts[0].RecallHandle}}, nil
}

func subscription(fields url.Values) map[string]*rocketmq.FilterExpression {
	filter := rocketmq.SUB_ALL
	if fields.Has("sql") {
		filter = rocketmq.NewFilterExpressionWithType(fields.Get("sql"), rocketmq.SQL92)
	} else if fields.Has("tags") {
		filter = rocketmq.NewFilterExpression(fields.Get("tags"))
	}
	return map[string]*rocketmq.FilterExpression{fields.Get("topic"): filter}
}

func check(message *rocketmq.MessageView) rocketmq.TransactionResolution {
	if strings.HasSuffix(string(message.GetBody()), "commit") {
		return rocketmq.COMMIT
	}
	return rocketmq.ROLLBACK
}

func listen(message *rocketmq.MessageView) rocketmq.ConsumerResult {
	listening.Lock()
	defer listening.Unlock()
	attempts[message.GetMessageId()]++
	if attempts[message.GetMessageId()] <= number(message.GetProperties()["failures"]) {
		return rocketmq.FAILURE
	}
	return rocketmq.SUCCESS
}

func show(message *rocketmq.MessageView) {
	say("message", url.Values{
		"id":      {message.GetMessageId()},
		"body":    {string(message.GetBody())},
		"tag":     {orEmpty(message.GetTag())},
		"keys":    {strings.Join(message.GetKeys(), " ")},
		"order":   {orEmpty(message.GetMessageGroup())},
		"amount":  {message.GetProperties()["amount"]},
		"attempt": {fmt.Sprint(message.GetDeliveryAttempt())},
	})
}

func say(kind string, fields url.Values) {
	fmt.Println(">", kind, fields.Encode())
}

func orEmpty(text *string) string {
	if text == nil {
		return ""
	}
	return *text
}

func number(text string) int {
	value, _ := strconv.Atoi(text)
	return value
}
