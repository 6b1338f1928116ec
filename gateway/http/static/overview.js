// The first page: is anything wrong, and how fast is it all going?

import { rateAndLag, recordAll } from "./chart.js";
import { total } from "./cluster.js";
import { badge, code, empty, h, href, link, note, panel, tile } from "./dom.js";
import { counted, duration, number, rate, size } from "./format.js";
import { groupsLayout } from "./groups.js";
import { table } from "./lists.js";
import { largestTopics } from "./retention.js";
import { get } from "./session.js";

const SKEW_WORTH_SHOWING_MS = 100;
const GROUPS_SHOWN = 5;

export const recordTotals = (cluster) => recordAll("all", cluster, cluster.totals);

function brokerGroup(group) {
  const skew = (ms) => (Math.abs(ms) < SKEW_WORTH_SHOWING_MS ? "in step" : `${duration(Math.abs(ms))} ${ms > 0 ? "ahead" : "behind"}`);
  const columns = [
    ["Broker", (member) => member.address, "mono"],
    ["Role", (member) => [badge(member.role), member.disk_full && badge("disk full"), member.state_differs && badge("state differs")]],
    ["Entries behind", (member) => number(member.lag), "n"],
    ["Clock", (member) => (member.clock_skew_ms == null || member.role === "unreachable" ? null : skew(member.clock_skew_ms)), "n"],
  ];
  const about = h("span.faint", null, `term ${number(group.term)} · log ${size(group.log_bytes)}`);
  return panel(
    [`Broker group ${group.name}`, !group.leader && badge("no leader"), about],
    table({ name: `brokers of ${group.name}`, columns, key: (member) => member.address }, group.members),
    largestTopics(group),
    group.hold_explanation && note("Retention cannot free part of the log. ", group.hold_explanation),
  );
}

function tiles(cluster) {
  const { totals } = cluster;
  const about = (value, text) => total(cluster, value, text);
  const oldest = totals.oldest_unread_age_ms == null ? null : `oldest unread ${duration(totals.oldest_unread_age_ms)}`;
  return h(".tiles", null, [
    tile("Topics", total(cluster, totals.topics), { to: href("topics"), detail: about(totals.messages, (n) => counted(n, "message")) }),
    tile("Incoming a second", total(cluster, totals.append_rate, rate), { detail: about(totals.consume_rate, (n) => `${rate(n)} consumed a second`) }),
    tile("Lag", total(cluster, totals.lag), { to: href("groups"), detail: oldest }),
    tile("Dead letters", total(cluster, totals.dead_letters), {
      to: href("dead-letters"),
      alarm: totals.dead_letters,
      detail: about(totals.retrying, (n) => `${number(n)} retrying`),
    }),
    tile("Parked transactions", total(cluster, totals.parked), {
      to: href("transactions"),
      alarm: totals.parked,
      detail: about(totals.undecided, (n) => `${number(n)} undecided`),
    }),
  ]);
}

export const overview = {
  title: () => "Overview",
  // The brokers are shown even to a user who may see no group.
  load: () => get("groups").catch(() => ({ rows: [] })),
  draw(cluster, query, { rows }) {
    const isNew = cluster.totals.topics === 0 && !cluster.isPartial;
    const groups = rows.length
      ? panel(["Consumer groups, the longest stuck first", link("All groups", "groups")], table(groupsLayout(cluster), rows.slice(0, GROUPS_SHOWN), cluster))
      : isNew && panel(null, empty("No messages yet", "Send one with ", code("mqcluster produce greetings hello")));
    return [tiles(cluster), rateAndLag(recordTotals(cluster)), cluster.groups.map(brokerGroup), groups];
  },
};
