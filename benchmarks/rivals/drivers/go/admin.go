package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

var background = context.Background()

func (r *request) info() *jetstream.StreamInfo {
	brief, cancel := context.WithTimeout(background, time.Second)
	defer cancel()
	return must(r.connect().Stream(brief, r.stream)).CachedInfo()
}

// A stream that will be read gets a durable consumer, which the stream's leader also leads.
func create(r *request) []float64 {
	js := r.connect()
	brief, cancel := context.WithTimeout(background, time.Second)
	defer cancel()
	maxBytes := int64(-1)
	if r.argument == "plain" {
		maxBytes = 1 << 30 // nobody reads it
	}
	stream := must(js.CreateStream(brief, jetstream.StreamConfig{
		Name: r.stream, Subjects: []string{r.stream, r.stream + ".>"}, Replicas: 3, Storage: jetstream.FileStorage,
		AllowMsgSchedules: r.argument == "delayed", MaxBytes: maxBytes, Duplicates: 10 * time.Minute,
	}))
	if r.argument != "read" && r.argument != "delayed" {
		return nil
	}
	config := jetstream.ConsumerConfig{Durable: r.stream, AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: 20_000}
	if r.argument == "delayed" {
		config.FilterSubject = r.stream
	}
	consumer := must(stream.CreateOrUpdateConsumer(background, config))
	for here := r.info().Cluster.Leader; must(consumer.Info(background)).Cluster.Leader != here; {
		subject := fmt.Sprintf("$JS.API.CONSUMER.LEADER.STEPDOWN.%s.%s", r.stream, r.stream)
		must(js.Conn().Request(subject, fmt.Appendf(nil, `{"placement": {"preferred": %q}}`, here), time.Second))
		time.Sleep(250 * time.Millisecond)
	}
	return nil
}

func leader(r *request) []float64 {
	cluster := r.info().Cluster
	if len(cluster.Replicas) != 2 || !cluster.Replicas[0].Current || !cluster.Replicas[1].Current {
		panic("a replica is not current")
	}
	return []float64{must(strconv.ParseFloat(cluster.Leader[1:], 64))} // the servers are n0, n1 and n2
}

func stored(r *request) []float64 {
	return []float64{float64(r.info().State.LastSeq)}
}

func remove(r *request) []float64 {
	check(r.connect().DeleteStream(background, r.stream))
	return nil
}
