// Topics.

import { rateAndLag, recordAll } from "./chart.js";
import { total } from "./cluster.js";
import { code, empty, h, href, hrefHere, messageLink, note, panel, tile, topicLink } from "./dom.js";
import { counted, number, rate, size, time } from "./format.js";
import { filterBox, keySearch, tabs } from "./forms.js";
import { subscriptionsLayout } from "./groups.js";
import { longTable, pagedTable } from "./lists.js";
import { preview } from "./preview.js";
import { retentionInBrief, retentionPanel, usageBadges } from "./retention.js";
import { get } from "./session.js";

const ORDERS = { name: "By name", rate: "Busiest", size: "Largest" };

export const topics = {
  title: () => "Topics",
  controls: (query) => filterBox(query, "Filter by name"),
  load: ({ filter, order, after }) => get("topics", { filter, order, after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Topic", (row) => [topicLink(row.name), row.usage && usageBadges(row.usage)], "name"],
      ["Queues", (row) => total(cluster, row.queues), "n"],
      ["In/s", (row) => total(cluster, row.rate, rate), "n"],
      ["Messages kept", (row) => total(cluster, row.messages), "n"],
      ["Messages ever", (row) => total(cluster, row.appended), "n"],
      ["On disk", (row) => total(cluster, row.usage?.size_bytes, size), "n"],
      ["Retention", (row) => row.usage && retentionInBrief(row.usage), "n"],
    ];
    const { topics: count, messages } = cluster.totals;
    const inAll = count != null && `${total(cluster, count, (n) => counted(n, "topic"))} in all, with ${total(cluster, messages, (n) => counted(n, "message"))}`;
    const choice = ([order, label]) => [label, hrefHere({ filter: query.filter, order }), order === (query.order ?? "name")];
    const hint = ["A topic's first message creates it: ", code("mqcluster produce greetings hello")];
    const none = query.filter ? empty("No topic has that in its name") : empty("No topics", hint);
    const list = pagedTable({ name: "topics", columns, key: (row) => row.name }, listing, { cluster, query, none });
    return panel([inAll, tabs(Object.entries(ORDERS).map(choice))], list);
  },
};

const topicControls = (current) => ({ name }) => [
  tabs([["Figures", href("topic", { name }), current === "topic"], ["Newest messages", href("newest", { name }), current === "newest"]]),
  keySearch({ topic: name }, { topicIsFixed: true }),
];

function queueTable(info) {
  const queues = info.broker_groups.flatMap((share) =>
    share.end_offsets.map((end, queue) => ({ share, queue, end, start: share.start_offsets[queue] })),
  );
  const columns = [
    ["Queue", (row) => `Queue ${row.queue}`],
    ["Broker group", (row) => row.share.broker_group],
    ["Written", (row) => (row.queue < row.share.write_queues ? "yes" : "no, only read")],
    ["First offset", (row) => number(row.start), "n"],
    ["Next offset", (row) => number(row.end), "n"],
    ["Messages kept", (row) => number(row.end - row.start), "n"],
  ];
  return longTable({ name: "queues", columns, key: (row) => `${row.share.broker_group} ${row.queue}` }, queues);
}

export const topic = {
  under: "topics",
  needs: "name",
  title: ({ name }) => `Topic ${name}`,
  controls: topicControls("topic"),
  load: ({ name, after }) => get("topic", { name, after }),
  draw(cluster, query, info) {
    const totals = info.totals ?? {};
    const none = note("No group reads this topic. To start one, run ", code(`mqcluster consume '${query.name}' --group readers`));
    const tiles = [
      tile("Messages kept", total(cluster, info.messages), { to: href("newest", { name: query.name }) }),
      tile("On disk", total(cluster, info.size_bytes, size)),
      tile("Incoming a second", total(cluster, totals.append_rate, rate)),
      tile("Lag of all groups", total(cluster, totals.lag)),
    ];
    return [
      h(".tiles", null, tiles),
      rateAndLag(recordAll(`topic ${query.name}`, cluster, totals)),
      panel("Consumer groups", pagedTable(subscriptionsLayout(cluster, "Group", "group"), info.subscriptions, { cluster, query, none })),
      info.broker_groups.map((share) => retentionPanel(share, info.broker_groups.length > 1)),
      panel("Queues", queueTable(info)),
    ];
  },
};

export const newest = {
  under: "topics",
  needs: "name",
  everyMs: 5000,
  title: topic.title,
  controls: topicControls("newest"),
  load: ({ name, after }) => get("newest", { topic: name, after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Id", (message) => [messageLink(message.id), h("small", null, time(message.stored_at))], "nowrap"],
      ["Message", preview, "text"],
      ["Queue", (message) => number(message.queue), "n"],
      ["Offset", (message) => number(message.offset), "n"],
    ];
    const key = (message) => `${message.broker_group} ${message.queue} ${message.offset}`;
    const none = empty("No messages", "Send one with ", code(`mqcluster produce '${query.name}' hello`));
    return panel(null, pagedTable({ name: "newest", columns, key }, listing, { cluster, query, none }));
  },
};
