// One look at the whole cluster: its brokers, its totals, and what is wrong with it.

import { number } from "./format.js";
import { get } from "./session.js";

const seen = new Set();

// Name servers forget a broker group that is down, which must not look as if all were well.
function vanished(groups, missing) {
  const names = groups.map((group) => group.name);
  for (const name of names) seen.add(name);
  const gone = [...seen].filter((name) => !names.includes(name) && !missing.includes(name));
  return [
    ...missing.map((name) => `topics are written in broker group '${name}', but no server lists it. Start its brokers.`),
    ...gone.map((name) => `broker group '${name}' is no longer listed. If it was removed on purpose, reload the page.`),
  ];
}

function troublesOf({ name, leader, members }) {
  const about = (has, text) => members.filter(has).map(({ address }) => `Broker ${address} of broker group ${name} ${text}.`);
  if (!leader) return [`Broker group ${name} has no leader.`];
  return [
    ...about((member) => member.role === "unreachable", "is unreachable"),
    ...about((member) => member.disk_full, "has a full disk"),
    ...about((member) => member.state_differs, "has a state that differs from the others'"),
  ];
}

export async function lookAtCluster() {
  const { groups, missing, totals, errors, now_ms } = await get("overview");
  const gaps = [...new Set([...errors, ...vanished(groups, missing)])];
  return {
    at: now_ms, // by the brokers' clock, never the browser's
    groups,
    totals: totals ?? {},
    isPartial: gaps.length > 0,
    troubles: [...groups.flatMap(troublesOf), ...gaps.map((gap) => `Figures are missing: ${gap}`)],
  };
}

// A sum over the broker groups. While one of them does not answer, it is only the least that there are.
export function total(cluster, value, format = number) {
  if (value == null) return null;
  return cluster.isPartial ? `≥\u00a0${format(value)}` : format(value);
}
