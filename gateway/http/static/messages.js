// Finding a message, and showing what became of it.

import { badge, code, empty, facts, groupLink, h, messageLink, note, panel, table, topicLink } from "./dom.js";
import { action, idSearch, keySearch } from "./forms.js";
import { number, size, time } from "./format.js";
import { broadcastMember } from "./groups.js";
import { get } from "./session.js";

const chip = (label, text) => text != null && h("span.chip", null, h("i", null, `${label} `), h("bdi", null, text));

export function preview(message) {
  const chips = [chip("tag", message.tag), message.keys.slice(0, 3).map((key) => chip("key", key)), message.binary && chip("body", "binary")];
  return [h(".clamp.mono", null, message.body, message.truncated && "…"), h(".chips", null, chips)];
}

export function redrive(group, id) {
  return action("Redrive", "redrive", { group, id }, { done: ({ count }) => (count ? `Redrove ${id}.` : `${id} was no longer a dead letter.`) });
}

export function decisions(id, state) {
  const decide = (label, name, effect, outcome) =>
    action(label, name, { id }, {
      question: effect && `${label} transaction ${id}? Its message will ${effect}. That is final.`,
      done: () => `Transaction ${id} ${outcome}.`,
    });
  return h(".actions", null, [
    state === "parked" && decide("Resume", "resume", null, "will be checked again"),
    decide("Commit", "commit", "be delivered", "is committed"),
    decide("Roll back", "rollback", "never be delivered", "is rolled back"),
  ]);
}

const controls = (query) => [keySearch(query), idSearch(query)];

export const search = {
  title: () => "Search",
  everyMs: 10000,
  controls,
  load: ({ topic, key }) => key != null && get("find", { topic, key }),
  draw(cluster, { topic, key }, listing) {
    if (key == null) {
      return panel(null, empty("Where is that message?", "Give its topic and one of its keys or its shard key, or else its id."));
    }
    if (!listing.rows.length) return panel(null, empty("No message found", "Nothing that ", topicLink(topic), " keeps has the key ", code(key)));
    const progress = (row) => h("div.progress", null, badge(row.state), groupLink(row.group), broadcastMember(row));
    const columns = [
      ["Id", (trace) => [messageLink(trace.id), h("small", null, time(trace.sent_at))], "nowrap"],
      ["State", (trace) => badge(trace.state)],
      ["Message", (trace) => preview(trace), "text"],
      ["Groups", (trace) => (trace.groups.length ? [trace.groups.map(progress), trace.more && "…"] : null), "name"],
    ];
    const more = listing.more && note(`These are the oldest ${listing.rows.length}. For all, run `, code("mqcluster message find"));
    return panel(null, table(columns, listing.rows), more);
  },
};

function progressTable({ id, groups }) {
  const when = (row) => (row.retry_at ? `again at ${time(row.retry_at)}` : row.failed_at && `failed at ${time(row.failed_at)}`);
  const columns = [
    ["Group", (row) => [groupLink(row.group), broadcastMember(row)], "name"],
    ["State", (row) => [badge(row.state), h("small", null, row.member)]],
    ["Failures", (row) => number(row.failures), "n"],
    ["Last error", (row) => row.error && [h(".warn", null, row.error), h("small", null, when(row))], "text"],
    ["", (row) => row.state === "dead" && redrive(row.group, id), "n"],
  ];
  return table(columns, groups);
}

export const message = {
  under: "search",
  title: () => "Message",
  everyMs: 5000,
  controls,
  load: ({ id }) => get("message", { id }),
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
    const more = message.more && note("More groups read it. For all, run ", code("mqcluster message show"));
    const isOpen = ["undecided", "parked"].includes(state);
    const kind = `${size(message.size_bytes)}${message.binary ? ", in hexadecimal" : ""}${message.truncated ? ", of which this is the start" : ""}`;
    return [
      panel([h("span.mono", null, message.id), badge(state), isOpen && decisions(message.id, state)], about),
      state === "stored" && panel("Consumer groups", message.groups.length ? progressTable(message) : note("No group reads this topic."), more),
      panel(["Body", h("span.faint", null, kind)], h("pre", null, message.body)),
      properties.length > 0 && panel("Properties", facts(properties.map(([name, value]) => [name, code(value)]))),
    ];
  },
};
