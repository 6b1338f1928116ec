// What waits outside the queues: timers, transactions and dead letters.

import { code, empty, groupLink, h, link, badge, messageLink, note, panel, table, tile, topicLink } from "./dom.js";
import { action } from "./forms.js";
import { counted, duration, number, sum, time } from "./format.js";
import { broadcastMember } from "./groups.js";
import { decisions, preview, redrive } from "./messages.js";
import { get } from "./session.js";

const onlyTheFirst = ({ more }, command) => more && note("There are more than this page reads. For all, run ", code(command));

export const timers = {
  title: () => "Timers",
  load: () => get("timers"),
  draw(cluster, query, lanes) {
    const used = lanes.filter((lane) => lane.waiting || lane.released);
    const nextMs = Math.min(...lanes.map((lane) => lane.next_due_ms ?? Infinity));
    const until = (ms) => (ms >= cluster.at ? `in ${duration(ms - cluster.at)}` : "now");
    const columns = [
      ["Lane", (lane) => (lane.level ? `Level ${lane.level}` : "Exact times and retries")],
      ["Delay", (lane) => duration(lane.delay_ms), "n"],
      ["Waiting", (lane) => number(lane.waiting), "n"],
      ["Released", (lane) => number(lane.released), "n"],
      ["Next due", (lane) => time(lane.next_due_ms), "n"],
    ];
    const levels = lanes.filter((lane) => lane.delay_ms).map((lane) => h("span.level", null, h("small", null, lane.level), duration(lane.delay_ms)));
    const tiles = [
      tile("Waiting", number(sum(lanes, (lane) => lane.waiting))),
      tile("Released", number(sum(lanes, (lane) => lane.released))),
      tile("Next due", nextMs < Infinity ? until(nextMs) : null),
    ];
    const none = empty("No delayed messages", "Send one with ", code("mqcluster produce TOPIC BODY --delay 5m"));
    return [h(".tiles", null, tiles), panel(null, used.length ? table(columns, used) : none), panel("Delay levels", h(".levels", null, levels))];
  },
};

export const transactions = {
  title: () => "Transactions",
  everyMs: 5000,
  controls: ({ state }) =>
    h(".tabs", null, [["All"], ["Parked", "parked"], ["Undecided", "undecided"]].map(([label, value]) =>
      h(value === state ? "span.on" : "span", null, link(label, "transactions", value && { state: value })))),
  load: ({ state }) => get("transactions", state ? { state } : {}),
  draw(cluster, { state }, listing) {
    const columns = [
      ["Transaction", (row) => [messageLink(row.id), h("small", null, time(row.stored_at))], "nowrap"],
      ["State", (row) => [badge(row.state), h("small", null, counted(row.checks, "check"))], "nowrap"],
      ["Topic", (row) => [topicLink(row.topic), h("small", null, `from ${row.producer_group}`)], "name"],
      ["Message", (row) => preview(row), "text"],
      ["", (row) => decisions(row.id, row.state), "n"],
    ];
    const none = empty(`No ${state ?? "open"} transactions`, "One is listed here until it is committed or rolled back.");
    return panel(null, listing.rows.length || listing.more ? table(columns, listing.rows) : none, onlyTheFirst(listing, "mqcluster txn list"));
  },
};

function redriveAll(group) {
  const question = `Deliver every dead letter of group ${group} to it again?`;
  return action("Redrive all", "redrive", { group }, { question, done: ({ count }) => `Redrove ${counted(count, "dead letter")}.` });
}

function groupsWithLetters(cluster) {
  const columns = [
    ["Group", (row) => [link(row.group, "dead-letters", { group: row.group }), broadcastMember(row)], "name"],
    ["Topic", (row) => topicLink(row.topic), "name"],
    ["Dead letters", (row) => number(row.dead_letters), "n"],
    ["Retrying", (row) => number(row.retrying), "n"],
    ["", (row) => h(".actions", null, link("Inspect", "dead-letters", { group: row.group }), redriveAll(row.group)), "n"],
  ];
  if (cluster.dead.length) return panel(null, table(columns, cluster.dead), cluster.isTruncated("dead") && note("These groups have the most."));
  return !cluster.errors.length && panel(null, empty("No dead letters", "A message becomes one when it has used up its retries."));
}

export const deadLetters = {
  title: ({ group }) => (group ? `Dead letters of ${group}` : "Dead letters"),
  everyMs: 5000,
  load: ({ group }) => group && get("dead-letters", { group }),
  draw(cluster, { group }, listing) {
    if (!group) return groupsWithLetters(cluster);
    if (!listing.rows.length) return panel(null, empty("No dead letters", "Group ", groupLink(group), " has none."));
    const columns = [
      ["Id", (row) => [messageLink(row.id), h("small", null, `died ${time(row.died_at)}`)], "nowrap"],
      ["Topic", (row) => [topicLink(row.topic), broadcastMember(row)], "name"],
      ["Message", (row) => preview(row), "text"],
      ["Last error", (row) => [h(".clamp.warn", { title: row.error }, row.error), h("small", null, `attempt ${row.attempt}`)], "text"],
      ["", (row) => redrive(group, row.id), "n"],
    ];
    const heading = [h("span", null, "Group ", groupLink(group)), redriveAll(group)];
    return panel(heading, table(columns, listing.rows), onlyTheFirst(listing, "mqcluster dlq list"));
  },
};
