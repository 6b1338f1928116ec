// Consumer groups.

import { record } from "./chart.js";
import { total } from "./cluster.js";
import { code, empty, facts, groupLink, h, link, note, panel, table, topicLink } from "./dom.js";
import { filterBox } from "./forms.js";
import { duration, number, rate } from "./format.js";
import { rateAndLag } from "./overview.js";
import { get } from "./session.js";

const STUCK_MS = 5000;

const deadLetters = (group, count) => (count ? h("span.warn", null, link(number(count), "dead-letters", { group })) : "0");
export const broadcastMember = (row) => row.broadcast && h("span.faint", null, ` as ${row.broadcast}`);

export function subscriptionTable(rows) {
  const columns = [
    ["Group", (row) => [groupLink(row.group), broadcastMember(row)], "name"],
    ["Topic", (row) => topicLink(row.topic), "name"],
    ["Members", (row) => (row.lag && !row.members ? h("span.warn", null, "none") : number(row.members)), "n"],
    ["Consumed/s", (row) => rate(row.rate), "n"],
    ["Lag", (row) => number(row.lag), "n"],
    ["Oldest unread", (row) => duration(row.oldest_unread_age_ms), "n"],
    ["Retrying", (row) => number(row.retrying), "n"],
    ["Dead letters", (row) => deadLetters(row.group, row.dead_letters), "n"],
  ];
  return table(columns, rows);
}

// Those that keep up go by name, since rows that moved with every count would be hard to click.
const stuckLag = (row) => (row.oldest_unread_age_ms > STUCK_MS ? row.lag : 0);
const stuckFirst = (a, b) => stuckLag(b) - stuckLag(a) || `${a.group} ${a.topic}`.localeCompare(`${b.group} ${b.topic}`);

export const groups = {
  title: () => "Consumer groups",
  controls: (query) => filterBox(query, "Filter by group or topic"),
  filter: (query) => query.filter,
  draw(cluster, query) {
    if (cluster.subscriptions.length) {
      const truncated = cluster.isTruncated("subscriptions") && note("These are the furthest behind. Filter to see others.");
      return panel(null, subscriptionTable(cluster.subscriptions.toSorted(stuckFirst)), truncated);
    }
    if (cluster.errors.length) return null;
    const hint = ["Start one with ", code("mqcluster consume TOPIC --group GROUP")];
    return panel(null, query.filter ? empty("No group or topic has that in its name") : empty("No consumer groups", hint));
  },
};

function subscriptionPanel(name, subscription) {
  const columns = [
    ["Broker group", (queue) => queue.broker_group],
    ["Queue", (queue) => number(queue.queue), "n"],
    ["Offset", (queue) => number(queue.offset), "n"],
    ["Lag", (queue) => number(queue.lag), "n"],
    ["Owner", (queue) => queue.owner, "mono"],
  ];
  const about = facts([
    ["Filter", subscription.filter && code(subscription.filter)],
    ["Members", subscription.members.length ? number(subscription.members.length) : h("span.warn", null, "none")],
    ["Lag", `${number(subscription.lag)}, with ${number(subscription.retrying)} retrying`],
    ["Oldest unread", duration(subscription.oldest_unread_age_ms)],
    ["Dead letters", deadLetters(name, subscription.dead_letters)],
  ]);
  return panel(h("span", null, "Reads ", topicLink(subscription.topic), broadcastMember(subscription)), about, table(columns, subscription.queues));
}

export const group = {
  under: "groups",
  title: ({ name }) => `Group ${name}`,
  filter: ({ name }) => name,
  load: ({ name }) => get("group", { name }),
  draw(cluster, { name }, info) {
    const rows = cluster.subscriptions.filter((row) => row.group === name && row.topic);
    const series = (field) => record(`group ${name} ${field}`, cluster.at, rows.length ? total(rows, field) : null);
    const retries = facts([
      ["At most", info.max_retries == null ? "16, or no limit for ordered consumers" : number(info.max_retries)],
      ["Delays", info.retry_delays_ms.map(duration).join(" ")],
    ]);
    return [
      rateAndLag([null, series("rate"), series("lag")]),
      info.topics.map((subscription) => subscriptionPanel(name, subscription)),
      info.more && note("It reads more than is shown here. For all of it, run ", code("mqcluster group show")),
      panel("Retries", retries),
    ];
  },
};
