// Users' quotas, and who is being slowed.

import { badge, code, empty, h, note, panel, warning } from "./dom.js";
import { counted, number, size } from "./format.js";
import { pagedTable } from "./lists.js";
import { get } from "./session.js";

const slowedIn = (cluster) => cluster.groups.flatMap((group) => group.slowed.map((slowed) => ({ ...slowed, brokerGroup: group.name })));

function rateColumn(cluster, heading, direction) {
  const content = (row) => {
    const allowance = row.allowances[`${direction}_rate`];
    const slowed = slowedIn(cluster).find((each) => each.user === row.user && each.brokerGroup === row.broker_group && each.direction === direction);
    if (!allowance) return null;
    const waiting = slowed?.waiting_requests > 0 && `, ${counted(slowed.waiting_requests, "request")} waiting`;
    return [`${size(allowance.limit)}/s `, slowed && badge("slowed"), h("small", null, `${size(allowance.used)} so far`, waiting)];
  };
  return [heading, content];
}

function countColumn(heading, name) {
  const content = ({ allowances }) => {
    if (!allowances[name]) return null;
    const { used, limit, refusals } = allowances[name];
    const text = `${number(used)} of ${number(limit)}`;
    return [used >= limit ? warning(text) : text, refusals > 0 && h("small", null, `${number(refusals)} refused`)];
  };
  return [heading, content, "n"];
}

export const quotas = {
  title: () => "Quotas",
  alarm: (cluster) => new Set(slowedIn(cluster).map((slowed) => slowed.user)).size,
  load: ({ after }) => get("quotas", { after }),
  draw(cluster, query, listing) {
    const columns = [
      ["User", (row) => [row.user, cluster.groups.length > 1 && h("small", null, `in ${row.broker_group}`)], "name"],
      rateColumn(cluster, "Sends", "send"),
      rateColumn(cluster, "Reads", "read"),
      countColumn("Connections", "connections"),
      countColumn("Topics", "topics"),
      countColumn("Groups", "groups"),
    ];
    const advice = ({ user, direction, brokerGroup }) =>
      note(`User ${user} is slowed in broker group ${brokerGroup}. To change that, run `, code(`mqcluster user quota ${user} --${direction}-rate SIZE`));
    const none = empty("No quotas", "Give a user one with ", code("mqcluster user quota alice --send-rate 10MiB"));
    const layout = { name: "quotas", columns, key: (row) => `${row.user} ${row.broker_group}` };
    const slowed = slowedIn(cluster);
    return [panel(null, pagedTable(layout, listing, { cluster, query, none })), slowed.length > 0 && panel("Being slowed", slowed.map(advice))];
  },
};
