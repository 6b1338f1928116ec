// Which member of a consumer group holds which message.

import { badge, broadcastMember, empty, groupLink, h, messageLink, panel, topicLink } from "./dom.js";
import { duration, number } from "./format.js";
import { pagedTable } from "./lists.js";
import { get } from "./session.js";

export const held = {
  under: "groups",
  needs: "group",
  everyMs: 2000,
  title: ({ group }) => `Messages held in ${group}`,
  load: ({ group, after }) => get("held", { group, after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Id", (row) => messageLink(row.id), "nowrap"],
      ["Topic", (row) => [topicLink(row.topic), broadcastMember(row)], "name"],
      ["Member", (row) => [h("span.mono", null, row.member), row.member_is_silent && [" ", badge("silent")]], "name"],
      ["Held for", (row) => duration(row.held_ms), "n"],
      ["Attempt", (row) => number(row.attempt), "n"],
    ];
    const whose = h("span", null, "Group ", groupLink(query.group), ", the longest held first");
    const layout = { name: "held", columns, key: (row) => `${row.id} ${row.topic} ${row.member}` };
    return panel(whose, pagedTable(layout, listing, { cluster, query, none: empty("No member holds a message") }));
  },
};
