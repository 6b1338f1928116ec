// The workloads for NATS JetStream, from nats.go. The requests and replies are described in ../__init__.py.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

type request struct {
	address, stream, argument string
	subjects                  []string // many topics are subjects of one stream
	seconds                   float64
	opened                    []*nats.Conn
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func (r *request) connect(options ...jetstream.JetStreamOpt) jetstream.JetStream {
	connection := must(nats.Connect(r.address, nats.NoReconnect()))
	r.opened = append(r.opened, connection)
	return must(jetstream.New(connection, options...))
}

func parse(words []string) *request {
	stream, count, many := strings.Cut(words[2], "*")
	r := &request{address: words[1], stream: stream, argument: words[4], subjects: []string{stream}}
	r.seconds = must(strconv.ParseFloat(words[3], 64))
	if many {
		r.subjects = nil
		for number := range must(strconv.Atoi(count)) {
			r.subjects = append(r.subjects, fmt.Sprint(stream, ".", number))
		}
	}
	return r
}

var verbs = map[string]func(*request) []float64{
	"create": create, "leader": leader, "stored": stored, "delete": remove,
	"put": put, "records": records, "dedup": deduplicated, "spread": spread, "send": onTimetable, "tasks": inTasks,
	"consume": consume, "together": together, "release": release, "hold": hold, "resume": resume,
}

func answer(words []string) (reply string) {
	r := parse(words)
	defer func() {
		for _, connection := range r.opened {
			connection.Close()
		}
		if failure := recover(); failure != nil {
			reply = strings.ReplaceAll(fmt.Sprint("failed: ", failure), "\n", " ")
		}
	}()
	return string(must(json.Marshal(append([]float64{}, verbs[words[0]](r)...))))
}

func main() {
	fmt.Println("[]")
	for requests := bufio.NewScanner(os.Stdin); requests.Scan(); {
		fmt.Println(answer(strings.SplitN(requests.Text(), " ", 5)))
	}
}
