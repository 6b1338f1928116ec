// Topics.

import { record } from "./chart.js";
import { total } from "./cluster.js";
import { code, empty, note, panel, table, topicLink } from "./dom.js";
import { filterBox, keySearch } from "./forms.js";
import { number, rate } from "./format.js";
import { subscriptionTable } from "./groups.js";
import { rateAndLag } from "./overview.js";
import { get } from "./session.js";

export const topics = {
  title: () => "Topics",
  controls: (query) => filterBox(query, "Filter by name"),
  filter: (query) => query.filter,
  draw(cluster, query) {
    const columns = [
      ["Topic", (row) => topicLink(row.name), "name"],
      ["Queues", (row) => number(row.queues), "n"],
      ["In/s", (row) => rate(row.rate), "n"],
      ["Messages kept", (row) => number(row.messages), "n"],
      ["Messages ever", (row) => number(row.appended), "n"],
    ];
    if (cluster.topics.length) {
      // By name, since rows that moved with their rates would be hard to click.
      const rows = cluster.topics.toSorted((a, b) => a.name.localeCompare(b.name));
      return panel(null, table(columns, rows), cluster.isTruncated("topics") && note("These are the busiest. Filter to see others."));
    }
    if (cluster.errors.length) return null;
    const hint = ["A topic's first message creates it: ", code("mqcluster produce TOPIC BODY")];
    return panel(null, query.filter ? empty("No topic has that in its name") : empty("No topics", hint));
  },
};

export const topic = {
  under: "topics",
  title: ({ name }) => `Topic ${name}`,
  controls: ({ name }) => keySearch({ topic: name }, { topicIsFixed: true }),
  filter: ({ name }) => name,
  load: ({ name }) => get("topic", { name }),
  draw(cluster, { name }, info) {
    const own = cluster.topics.find((row) => row.name === name);
    const subscriptions = cluster.subscriptions.filter((row) => row.topic === name);
    const series = (what, value) => record(`topic ${name} ${what}`, cluster.at, own ? value : null);
    const queues = info.broker_groups.flatMap((share) =>
      share.end_offsets.map((end, queue) => ({ share, queue, end, start: share.start_offsets[queue] })),
    );
    const columns = [
      ["Broker group", (row) => row.share.broker_group],
      ["Queue", (row) => number(row.queue), "n"],
      ["Written", (row) => (row.queue < row.share.write_queues ? "yes" : "no, only read")],
      ["First offset", (row) => number(row.start), "n"],
      ["Next offset", (row) => number(row.end), "n"],
      ["Messages kept", (row) => number(row.end - row.start), "n"],
    ];
    return [
      rateAndLag([series("in", own?.rate), series("out", total(subscriptions, "rate")), series("lag", total(subscriptions, "lag"))]),
      panel("Consumer groups", subscriptions.length ? subscriptionTable(subscriptions) : note("No group reads this topic.")),
      panel("Queues", table(columns, queues)),
    ];
  },
};
