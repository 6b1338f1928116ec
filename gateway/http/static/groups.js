// Consumer groups.

import { rateAndLag, recordAll } from "./chart.js";
import { total } from "./cluster.js";
import { broadcastMember, code, empty, facts, groupLink, h, href, link, note, panel, tile, topicLink, warning } from "./dom.js";
import { duration, number, rate } from "./format.js";
import { filterBox } from "./forms.js";
import { longTable, pagedTable } from "./lists.js";
import { get } from "./session.js";

// The query that names exactly one subscription of a group. An empty `broadcast` is the shared one.
export const subscriptionOf = ({ topic, broadcast }) => ({ topic, broadcast: broadcast ?? "" });
export const subscriptionKey = (row) => `${row.group} ${row.topic} ${row.broadcast}`;

function figureColumns(cluster) {
  const letters = (row) => link(total(cluster, row.dead_letters), "letters", { group: row.group, ...(row.has_others ? {} : subscriptionOf(row)) });
  return [
    ["Lag", (row) => total(cluster, row.lag), "n"],
    ["Oldest unread", (row) => duration(row.oldest_unread_age_ms), "n"],
    ["Members", (row) => (row.lag && !row.members ? warning("none") : number(row.members)), "n"],
    ["Consumed/s", (row) => total(cluster, row.rate, rate), "n"],
    ["Retrying", (row) => total(cluster, row.retrying), "n"],
    ["Dead letters", (row) => (row.dead_letters ? warning(letters(row)) : total(cluster, 0)), "n"],
  ];
}

export function groupsLayout(cluster) {
  const reads = (row) => row.topic && [topicLink(row.topic), broadcastMember(row), row.has_others && h("span.faint", null, " and others")];
  const columns = [["Group", (row) => groupLink(row.group), "name"], ["Reads", reads, "name"], ...figureColumns(cluster)];
  return { name: "groups", columns, key: (row) => row.group };
}

// A row has the name that `field` gives, "group" or "topic", and leads to the whole of that subscription.
export function subscriptionsLayout(cluster, heading, field) {
  const name = (row) => [link(row[field], "group", { name: row.group, ...subscriptionOf(row) }), broadcastMember(row)];
  return { name: "subscriptions", columns: [[heading, name, "name"], ...figureColumns(cluster)], key: subscriptionKey };
}

export const groups = {
  title: () => "Consumer groups",
  controls: (query) => filterBox(query, "Filter by group or topic"),
  load: ({ filter, after }) => get("groups", { filter, after }),
  draw(cluster, query, listing) {
    const hint = ["Start one with ", code("mqcluster consume greetings --group readers")];
    const none = query.filter ? empty("No group or topic has that in its name") : empty("No consumer groups", hint);
    return panel(null, pagedTable(groupsLayout(cluster), listing, { cluster, query, none }));
  },
};

function memberTable(cluster, { members }) {
  const columns = [
    ["Member", (member) => member.id, "mono"],
    ["Messages held", (member) => total(cluster, member.held), "n"],
  ];
  return longTable({ name: "members", columns, key: (member) => member.id }, members);
}

function queueTable({ queues }) {
  const columns = [
    ["Queue", (queue) => `Queue ${queue.queue}`],
    ["Broker group", (queue) => queue.broker_group],
    ["Offset", (queue) => number(queue.offset), "n"],
    ["Lag", (queue) => number(queue.lag), "n"],
  ];
  // Only RocketMQ's ordered consumers lock queues.
  if (queues.some((queue) => queue.owner)) columns.push(["Locked by", (queue) => queue.owner, "mono"]);
  return longTable({ name: "queues", columns, key: (queue) => `${queue.broker_group} ${queue.queue}` }, queues);
}

function subscriptionPanel(cluster, name, subscription) {
  const about = facts([
    ["Filter", subscription.filter && code(subscription.filter)],
    ["Members", subscription.members.length ? number(subscription.members.length) : warning("none")],
    ["Lag", `${total(cluster, subscription.lag)}, with ${total(cluster, subscription.retrying)} retrying`],
  ]);
  const reads = h("span", null, "Reads ", topicLink(subscription.topic), broadcastMember(subscription));
  const whoHolds = link("Who holds what", "held", { group: name });
  return panel([reads, whoHolds], about, memberTable(cluster, subscription), queueTable(subscription));
}

function groupTiles(cluster, name, totals) {
  return h(".tiles", null, [
    tile("Lag", total(cluster, totals.lag)),
    tile("Oldest unread", duration(totals.oldest_unread_age_ms)),
    tile("Retrying", total(cluster, totals.retrying)),
    tile("Dead letters", total(cluster, totals.dead_letters), { to: href("letters", { group: name }), alarm: totals.dead_letters }),
  ]);
}

export const group = {
  under: "groups",
  needs: "name",
  title: ({ name }) => `Group ${name}`,
  load: ({ name, topic, broadcast, after }) => get("group", { name, topic, broadcast, after }),
  draw(cluster, query, info) {
    const totals = info.totals ?? {};
    const { consumed, lag } = recordAll(`group ${query.name}`, cluster, totals);
    const subscriptions = { ...info.subscriptions, rows: info.subscriptions.rows.filter((row) => row.topic) };
    const none = note("It reads no topic yet.");
    const topics = panel("Topics", pagedTable(subscriptionsLayout(cluster, "Topic", "topic"), subscriptions, { cluster, query, none }));
    const chosen = info.chosen && subscriptionPanel(cluster, query.name, info.chosen);
    const retries = facts([
      ["At most", info.max_retries == null ? "16, or no limit for ordered consumers" : number(info.max_retries)],
      ["Delays", info.retry_delays_ms.map(duration).join(" ")],
    ]);
    return [
      groupTiles(cluster, query.name, totals),
      rateAndLag({ consumed, lag }),
      query.topic ? [chosen, topics] : [topics, chosen], // what was just clicked must not lie below a long list
      panel("Retries", retries),
    ];
  },
};
