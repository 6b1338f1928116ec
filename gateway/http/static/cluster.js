// One look at the whole cluster: each broker group's summary, added up.

import { sum } from "./format.js";
import { get } from "./session.js";

const add = (a, b) => (a == null || b == null ? null : a + b);
const most = (a, b) => (a == null ? b : Math.max(a, b ?? 0));
// These are the same in each broker group that has a share, or else the worst counts.
const NOT_ADDED = { topics: most, groups: most, members: most, oldest_unread_age_ms: most };
const NAMES = ["name", "group", "topic", "broadcast"];

function merge(a, b) {
  const merged = (key) => (NAMES.includes(key) ? a[key] : (NOT_ADDED[key] ?? add)(a[key], b[key]));
  return Object.fromEntries(Object.keys(a).map((key) => [key, merged(key)]));
}

function mergeRows(rows) {
  const byName = new Map();
  for (const row of rows) {
    const key = NAMES.map((name) => row[name]).join(" ");
    byName.set(key, byName.has(key) ? merge(byName.get(key), row) : row);
  }
  return [...byName.values()];
}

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

export async function lookAtCluster(filter) {
  const { groups, missing, summaries } = await get("overview", { filter });
  const parts = Object.values(summaries).filter((summary) => !summary.error);
  const errors = Object.values(summaries).flatMap((summary) => summary.error ?? []);
  const rows = (kind) => mergeRows(parts.flatMap((part) => part[kind]));
  const topics = rows("topics");
  const subscriptions = rows("subscriptions").sort((a, b) => b.lag - a.lag);
  const totals = parts.length ? parts.map((part) => part.totals).reduce(merge) : {};
  if (parts.length > 1) {
    // A name may be in one broker group or in several, which only the rows tell.
    totals.topics = Math.max(totals.topics, topics.length);
    totals.groups = Math.max(totals.groups, new Set(subscriptions.map((subscription) => subscription.group)).size);
  }
  return {
    at: Date.now(),
    groups,
    errors: [...errors.map((error) => error.replace(/^.*?the deadline passed: /, "")), ...vanished(groups, missing)],
    totals,
    ageMs: Math.max(0, ...parts.map((part) => part.age_ms)),
    topics,
    subscriptions,
    dead: rows("dead").sort((a, b) => b.dead_letters - a.dead_letters),
    isTruncated: (kind) => parts.some((part) => part[kind].length >= 200),
  };
}

// The sum of a field, or null if a row does not know it yet.
export const total = (rows, field) => (rows.some((row) => row[field] == null) ? null : sum(rows, (row) => row[field]));
