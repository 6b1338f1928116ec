package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const bodyBytes, poolBytes, tasks = 100, 8_000_000, 64

// A source gives a new message each time, since publishing writes its reply subject into it.
type source func(number int) *nats.Msg

func since(start time.Time) float64 { return time.Since(start).Seconds() }

func (r *request) bodies(size int) source {
	pool := make([]byte, poolBytes)
	must(rand.Read(pool))
	return func(number int) *nats.Msg {
		at := number % (poolBytes / size) * size
		return &nats.Msg{Subject: r.subjects[number%len(r.subjects)], Data: pool[at : at+size]}
	}
}

type pipeline struct {
	jetstream.JetStream
	failure atomic.Pointer[error]
}

// The window is 16,000 messages, or 16 MB if that is less.
func (r *request) pipeline(size int) *pipeline {
	p := &pipeline{}
	note := func(_ jetstream.JetStream, _ *nats.Msg, err error) { p.failure.Store(&err) }
	window := jetstream.WithPublishAsyncMaxPending(min(16_000, 16_000_000/size))
	p.JetStream = r.connect(window, jetstream.WithPublishAsyncErrHandler(note))
	return p
}

func (p *pipeline) putAll(next source, seconds float64) float64 {
	count := 0
	for start := time.Now(); count == 0 || count%16 != 0 || since(start) < seconds; count++ {
		must(p.PublishMsgAsync(next(count), jetstream.WithStallWait(time.Minute)))
	}
	<-p.PublishAsyncComplete()
	if failure := p.failure.Load(); failure != nil {
		panic(*failure)
	}
	return float64(count)
}

func (r *request) pipelined(next source, size int) []float64 {
	p := r.pipeline(size)
	must(p.PublishMsg(background, next(0)))
	start := time.Now()
	count := p.putAll(next, r.seconds)
	return []float64{1 + count, count / since(start)}
}

func put(r *request) []float64 {
	size := must(strconv.Atoi(r.argument))
	return r.pipelined(r.bodies(size), size)
}

func spread(r *request) []float64 { return r.pipelined(r.bodies(bodyBytes), bodyBytes) }

func deduplicated(r *request) []float64 {
	next := r.bodies(bodyBytes)
	return r.pipelined(func(number int) *nats.Msg {
		message := next(number)
		message.Header = nats.Header{jetstream.MsgIDHeader: {rand.Text()}}
		return message
	}, bodyBytes)
}

// The tag and the key are in the subject, still in base64, since a subject cannot hold every character.
func records(r *request) []float64 {
	var all []nats.Msg
	for line := range strings.Lines(string(must(os.ReadFile(r.argument)))) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), " ")
		subject := fmt.Sprintf("%s._%s._%s", r.stream, fields[2], fields[1])
		all = append(all, nats.Msg{Subject: subject, Data: must(base64.StdEncoding.DecodeString(fields[0]))})
	}
	return r.pipelined(func(number int) *nats.Msg {
		record := &all[number%len(all)]
		return &nats.Msg{Subject: record.Subject, Data: record.Data}
	}, bodyBytes)
}

func onTimetable(r *request) []float64 {
	js, next, perSecond := r.connect(), r.bodies(bodyBytes), must(strconv.ParseFloat(r.argument, 64))
	must(js.PublishMsg(background, next(0)))
	count := math.Ceil(perSecond * r.seconds)
	reply, start := []float64{1 + count}, time.Now()
	for number := range int(count) {
		due := start.Add(time.Duration(float64(number) / perSecond * 1e9))
		for time.Sleep(time.Until(due) - 1500*time.Microsecond); time.Now().Before(due); {
			runtime.Gosched()
		}
		must(js.PublishMsg(background, next(number)))
		reply = append(reply, since(due))
	}
	return reply
}

func inTasks(r *request) []float64 {
	next, clients := r.bodies(bodyBytes), make([]jetstream.JetStream, must(strconv.Atoi(r.argument)))
	for number := range clients {
		clients[number] = r.connect()
		must(clients[number].PublishMsg(background, next(number)))
	}
	var count atomic.Int64
	var running sync.WaitGroup
	failures, start := make([]error, tasks), time.Now()
	for task := range tasks {
		running.Go(func() {
			for more := true; more; more = failures[task] == nil && since(start) < r.seconds {
				_, failures[task] = clients[task%len(clients)].PublishMsg(background, next(int(count.Add(1))))
			}
		})
	}
	running.Wait()
	for _, failure := range failures {
		check(failure)
	}
	return []float64{float64(len(clients)) + float64(count.Load()), float64(count.Load()) / since(start)}
}

type reading struct {
	consumer jetstream.Consumer
	bytes    atomic.Int64
	firstAt  atomic.Pointer[time.Time]
}

func (r *request) read() *reading {
	g := &reading{consumer: must(r.connect().Consumer(background, r.stream, r.stream))}
	must(g.consumer.Consume(func(message jetstream.Msg) {
		if g.firstAt.Load() == nil {
			now := time.Now()
			g.firstAt.Store(&now)
		}
		if message.Ack() == nil {
			g.bytes.Add(int64(len(message.Data())))
		}
	}, jetstream.PullMaxMessages(8000)))
	return g
}

// It waits until that many are read, and the server has every acknowledgement.
func (g *reading) finish(count float64) []float64 {
	for float64(g.bytes.Load()) < count*bodyBytes || must(g.consumer.Info(background)).NumAckPending > 0 {
		time.Sleep(2 * time.Millisecond)
	}
	if float64(g.bytes.Load()) != count*bodyBytes {
		panic("more was read than was sent")
	}
	return []float64{count, count / since(*g.firstAt.Load())}
}

func consume(r *request) []float64 {
	count := r.pipeline(bodyBytes).putAll(r.bodies(bodyBytes), r.seconds)
	return r.read().finish(count)
}

func together(r *request) []float64 {
	p, next, g := r.pipeline(bodyBytes), r.bodies(bodyBytes), r.read()
	must(p.PublishMsg(background, next(0)))
	g.finish(1)
	start := time.Now()
	count := p.putAll(next, r.seconds)
	g.finish(1 + count)
	return []float64{1 + count, count / since(start)}
}

// Each schedule needs a subject of its own.
func release(r *request) []float64 {
	due := time.UnixMilli(must(strconv.ParseInt(r.argument, 10, 64))).UTC().Format(time.RFC3339)
	next, g := r.bodies(bodyBytes), r.read()
	count := r.pipeline(bodyBytes).putAll(func(number int) *nats.Msg {
		header := nats.Header{"Nats-Schedule": {"@at " + due}, "Nats-Schedule-Target": {r.stream}}
		return &nats.Msg{Subject: fmt.Sprint(r.stream, ".", number), Header: header, Data: next(number).Data}
	}, r.seconds)
	if g.firstAt.Load() != nil {
		panic("timers arrived before all were stored")
	}
	return g.finish(count)
}

var held jetstream.JetStream

func hold(r *request) []float64 {
	held = r.connect()
	r.opened = nil
	r.sendUntilStored()
	return nil
}

func resume(r *request) []float64 {
	r.opened = append(r.opened, held.Conn())
	return []float64{r.sendUntilStored()}
}

func (r *request) sendUntilStored() float64 {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		brief, cancel := context.WithTimeout(background, 100*time.Millisecond)
		_, err := held.Publish(brief, r.stream, make([]byte, bodyBytes), jetstream.WithRetryAttempts(0))
		cancel()
		if err == nil || since(start) > r.seconds {
			check(err)
			return since(start)
		}
	}
}
