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

export async function lookAtCluster(filter) {
  const { groups, summaries } = await get("overview", { filter });
  const parts = Object.values(summaries).filter((summary) => !summary.error);
  const rows = (kind) => mergeRows(parts.flatMap((part) => part[kind]));
  return {
    at: Date.now(),
    groups,
    errors: Object.values(summaries).flatMap((summary) => summary.error ?? []),
    totals: parts.length ? parts.map((part) => part.totals).reduce(merge) : {},
    ageMs: Math.max(0, ...parts.map((part) => part.age_ms)),
    topics: rows("topics"),
    feeds: rows("feeds").sort((a, b) => b.lag - a.lag),
    dead: rows("dead").sort((a, b) => b.dead_letters - a.dead_letters),
    isCut: (kind) => parts.some((part) => part[kind].length >= 200),
  };
}

// The sum of a field, or null if a row does not know it yet.
export const total = (rows, field) => (rows.some((row) => row[field] == null) ? null : sum(rows, (row) => row[field]));
