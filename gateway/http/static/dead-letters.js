// Dead letters: the subscriptions that have some, and one group's.

import { actionButton } from "./actions.js";
import { total } from "./cluster.js";
import { badge, broadcastMember, empty, facts, groupLink, h, link, messageLink, panel, topicLink } from "./dom.js";
import { counted, gist, time } from "./format.js";
import { filterBox } from "./forms.js";
import { subscriptionKey, subscriptionOf } from "./groups.js";
import { pagedTable } from "./lists.js";
import { preview } from "./preview.js";
import { get } from "./session.js";

const reader = ({ group, broadcast }) => (broadcast ? `member ${broadcast} of group ${group}` : `group ${group}`);

// The letter is one subscription's copy of a message. Other broadcast members' copies stay.
export function redriveButton(group, letter) {
  const query = { group, id: letter.id, ...subscriptionOf(letter) };
  return actionButton("Redrive", {
    call: "redrive",
    query,
    subject: JSON.stringify(query),
    doing: `Redriving ${letter.id} to ${reader(query)}`,
    done: ({ count }) => (count ? `Redrove ${letter.id} to ${reader(query)}.` : `${letter.id} was no longer a dead letter.`),
  });
}

// Without a topic and a broadcast member, it takes the whole group's.
function redriveAllButton({ group, topic, broadcast }) {
  const query = { group, topic, broadcast };
  const whose = `${topic ? ` of ${topic}` : ""} to ${reader(query)}`;
  const ask = async () => ({
    question: `Redrive ${counted((await get("count-dead-letters", query)).count, "dead letter")}?`,
    details: [
      facts([["Group", group], ["Topic", topic ?? "All that it reads"], ["Broadcast member", broadcast == null ? "All, if it has any" : broadcast || null]]),
      h("p", null, "They are delivered again, from attempt 1. So is any that dies before you confirm."),
    ],
  });
  const done = ({ count }) => `Redrove ${counted(count, "dead letter")}${whose}.`;
  return actionButton("Redrive all", { call: "redrive", query, subject: JSON.stringify(query), ask, doing: `Redriving the dead letters${whose}`, done });
}

export const deadLetters = {
  title: () => "Dead letters",
  alarm: ({ totals }) => totals.dead_letters,
  controls: (query) => filterBox(query, "Filter by group or topic"),
  load: ({ filter, after }) => get("with-dead-letters", { filter, after }),
  draw(cluster, query, listing) {
    const scope = (row) => ({ group: row.group, ...subscriptionOf(row) });
    const columns = [
      ["Group", (row) => [link(row.group, "letters", { group: row.group }), broadcastMember(row)], "name"],
      ["Topic", (row) => topicLink(row.topic), "name"],
      ["Dead letters", (row) => total(cluster, row.dead_letters), "n"],
      ["Retrying", (row) => total(cluster, row.retrying), "n"],
      ["", (row) => h(".actions", null, link("Inspect", "letters", scope(row)), redriveAllButton(scope(row))), "do"],
    ];
    const none = query.filter
      ? empty("No dead letters in a group or topic with that in its name")
      : empty("No dead letters", "A message becomes one when it has used up its retries, or is rejected.");
    return panel(null, pagedTable({ name: "with dead letters", columns, key: subscriptionKey }, listing, { cluster, query, none }));
  },
};

export const lettersOfGroup = {
  under: "dead-letters",
  needs: "group",
  everyMs: 5000,
  title: ({ group }) => `Dead letters of ${group}`,
  load: ({ group, topic, broadcast, after }) => get("dead-letters", { group, topic, broadcast, after }),
  draw(cluster, query, listing) {
    const { group } = query;
    const columns = [
      ["Id", (row) => [messageLink(row.id), h("small", null, `died ${time(row.died_at)}`)], "nowrap"],
      ["Topic", (row) => [topicLink(row.topic), broadcastMember(row)], "name"],
      ["Message", preview, "text"],
      ["Last error", (row) => [h(".clamp.warn", null, gist(row.error)), h("small", null, row.rejected && [badge("rejected"), " "], `attempt ${row.attempt}`)], "text"],
      ["", (row) => h(".actions", null, redriveButton(group, row)), "do"],
    ];
    const whose = h("span", null, "Group ", groupLink(group), broadcastMember(query), query.topic && [", topic ", topicLink(query.topic)]);
    const layout = { name: "letters", columns, key: (row) => `${row.id} ${row.topic} ${row.broadcast}` };
    const list = pagedTable(layout, listing, { cluster, query, none: empty("No dead letters") });
    return panel([whose, listing.rows.length > 0 && redriveAllButton(query)], list);
  },
};
