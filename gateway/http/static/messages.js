// Finding a message, and showing what became of it.

import { redriveButton } from "./dead-letters.js";
import { badge, broadcastMember, code, empty, facts, groupLink, h, messageLink, note, panel, topicLink } from "./dom.js";
import { number, size, time } from "./format.js";
import { idSearch, keySearch } from "./forms.js";
import { pagedTable } from "./lists.js";
import { preview } from "./preview.js";
import { get } from "./session.js";
import { cancelButton } from "./timers.js";
import { decisionButtons } from "./transactions.js";

const controls = (query) => [keySearch(query), idSearch(query)];

// A pasted key often brings a space along. If that one finds nothing, the key without it is tried.
async function find({ topic, key, after }) {
  const listing = await get("find", { topic, key, after });
  if (listing.rows.length || listing.next || key.trim() === key || !key.trim()) return listing;
  return { ...(await get("find", { topic, key: key.trim(), after })), isTrimmed: true };
}

function groupsInBrief({ groups, group_count }) {
  const line = (row) => h("div.progress", null, badge(row.state), groupLink(row.group), broadcastMember(row));
  return groups.length ? [groups.map(line), group_count > groups.length && h("small", null, `and ${number(group_count - groups.length)} more`)] : null;
}

export const search = {
  title: () => "Search",
  everyMs: 10000,
  controls,
  load: (query) => (query.topic && query.key ? find(query) : null),
  draw(cluster, query, listing) {
    if (!listing) return panel(null, empty("Where is that message?", "Give its topic and one of its keys or its shard key, or else its id."));
    const columns = [
      ["Id", (trace) => [messageLink(trace.id), h("small", null, time(trace.sent_at))], "nowrap"],
      ["State", (trace) => badge(trace.state)],
      ["Message", preview, "text"],
      ["Groups", groupsInBrief, "name"],
    ];
    const quoted = (key) => code(`"${key}"`);
    const none = empty("No message found", "Nothing that ", topicLink(query.topic), " keeps has the key ", quoted(query.key), ". A key must match exactly, in case too.");
    const trimmed = listing.isTrimmed && note("No message has the key ", quoted(query.key), ", with its spaces. These have ", quoted(query.key.trim()));
    const list = pagedTable({ name: "found", columns, key: (trace) => trace.id }, listing, { cluster, query, none });
    return listing.rows.length ? panel("Newest first", trimmed, list) : panel(null, list);
  },
};

function progressTable(cluster, query, { id, topic, groups, next }) {
  const when = (row) => (row.retry_at ? `again at ${time(row.retry_at)}` : row.failed_at && `failed at ${time(row.failed_at)}`);
  const columns = [
    ["Group", (row) => [groupLink(row.group), broadcastMember(row)], "name"],
    ["State", (row) => [badge(row.state), row.rejected && badge("rejected"), h("small", null, row.member)]],
    ["Failures", (row) => number(row.failures), "n"],
    ["Last error", (row) => row.error && [h("pre.warn", null, row.error), h("small", null, when(row))], "text wide"],
    ["", (row) => row.state === "dead" && h(".actions", null, redriveButton(row.group, { id, topic, broadcast: row.broadcast })), "do"],
  ];
  const layout = { name: "progress", columns, key: (row) => `${row.group} ${row.broadcast}` };
  return pagedTable(layout, { rows: groups, next }, { cluster, query, none: note("No group reads this topic.") });
}

export const message = {
  under: "search",
  needs: "id",
  title: () => "Message",
  everyMs: 5000,
  controls,
  load: ({ id, after }) => get("message", { id, after }),
  draw(cluster, query, message) {
    const { state } = message;
    const about = facts([
      ["Topic", topicLink(message.topic)],
      ["Place", `broker group ${message.broker_group}, queue ${message.queue}${message.offset < 0 ? "" : `, offset ${number(message.offset)}`}`],
      ["Sent", time(message.sent_at)],
      ["Due", time(message.due_at)],
      ["Entered its queue", state === "stored" ? time(message.stored_at) : null],
      ["Producer group", message.producer_group],
      ["Tag", message.tag == null ? null : code(message.tag)],
      ["Keys", message.keys.length ? message.keys.map(code) : null],
      ["Shard key", message.shard_key == null ? null : code(message.shard_key)],
    ]);
    const properties = Object.entries(message.properties);
    const buttons = [["undecided", "parked"].includes(state) && decisionButtons(message), state === "scheduled" && cancelButton(message)];
    const kind = `${size(message.size_bytes)}${message.binary ? ", in hexadecimal" : ""}${message.truncated ? ", of which this is the start" : ""}`;
    const rest = message.truncated && note("For all of it, run ", code(`mqcluster message show ${message.id} --json`));
    return [
      panel([h("span.mono", null, message.id), badge(state), buttons], about),
      state === "stored" && panel("Consumer groups", progressTable(cluster, query, message)),
      panel(["Body", h("span.faint", null, kind)], h("pre", null, message.body), rest),
      properties.length > 0 && panel("Properties", facts(properties.map(([name, value]) => [name, code(value)]))),
    ];
  },
};
