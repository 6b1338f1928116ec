// The first page: is anything wrong, and how fast is it all going?

import { chart, record } from "./chart.js";
import { badge, code, empty, h, link, note, panel, table, tile } from "./dom.js";
import { counted, duration, number, rate, size } from "./format.js";
import { subscriptionTable } from "./groups.js";

const SKEW_WORTH_SHOWING_MS = 100;

export function recordTotals({ at, totals }) {
  return ["append_rate", "consume_rate", "lag"].map((name) => record(name, at, totals[name]));
}

export function rateAndLag([appended, consumed, lag]) {
  const rates = [{ name: "In", points: appended, tone: "first" }, { name: "Consumed", points: consumed, tone: "second" }];
  const owed = [{ name: "Owed", points: lag, tone: "third" }];
  return h(".pair", null, chart("Messages a second", rates.filter((line) => line.points), rate), chart("Lag", owed, number));
}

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
    table(columns, group.members),
    group.hold_explanation && note("Retention cannot cut the log. ", group.hold_explanation),
  );
}

export const overview = {
  title: () => "Overview",
  draw(cluster) {
    const { totals, subscriptions } = cluster;
    const about = (count, text) => (count == null ? null : text(count));
    const tiles = [
      tile("Topics", number(totals.topics), { page: "topics", detail: about(totals.messages, (n) => counted(n, "message")) }),
      tile("Incoming a second", rate(totals.append_rate), { detail: about(totals.consume_rate, (n) => `${rate(n)} consumed a second`) }),
      tile("Lag", number(totals.lag), { page: "groups", detail: about(totals.groups, (n) => `in ${counted(n, "consumer group")}`) }),
      tile("Dead letters", number(totals.dead_letters), {
        page: "dead-letters",
        alarm: totals.dead_letters,
        detail: about(totals.retrying, (n) => `${number(n)} retrying`),
      }),
      tile("Parked transactions", number(totals.parked), {
        page: "transactions",
        alarm: totals.parked,
        detail: about(totals.undecided, (n) => `${number(n)} undecided`),
      }),
    ];
    const behind = subscriptions.length
      ? panel(["Furthest behind", link("All groups", "groups")], subscriptionTable(subscriptions.slice(0, 5)))
      : totals.topics === 0 && panel(null, empty("No messages yet", "Send one with ", code("mqcluster produce greetings hello")));
    return [h(".tiles", null, tiles), rateAndLag(recordTotals(cluster)), cluster.groups.map(brokerGroup), behind];
  },
};
