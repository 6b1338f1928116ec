// What a topic takes on disk, how long it is kept, and what holds it.

import { badge, broadcastMember, facts, groupLink, h, note, panel, topicLink } from "./dom.js";
import { counted, duration, size } from "./format.js";

const keptFor = (usage) => (usage.retention_ms == null ? "forever" : duration(usage.retention_ms));

export function retentionInBrief(usage) {
  return [keptFor(usage), usage.retention_bytes != null && h("small", null, `at most ${size(usage.retention_bytes)}`)];
}

export const usageBadges = (usage) => [usage.refuses_sends && [" ", badge("refuses sends")], usage.held_by && [" ", badge("held")]];

// It is for one broker group, since a size limit counts in each by itself.
export function retentionPanel(share, isOneOfSeveral) {
  const { usage } = share;
  const hold = usage.held_by;
  const about = facts([
    ["On disk", `${size(usage.size_bytes)} on each broker`],
    ["Of that, waiting", usage.waiting_bytes ? `${size(usage.waiting_bytes)} of delayed messages, open transactions and dead letters` : null],
    ["Kept", usage.retention_ms == null ? "forever" : `for ${keptFor(usage)}`],
    ["Size limit", usage.retention_bytes == null ? "none of its own" : size(usage.retention_bytes)],
    ["Deleted early", usage.deleted_early ? `${counted(usage.deleted_early, "message")}, since the leader began` : null],
    ["Held by", hold?.group ? [groupLink(hold.group), broadcastMember(hold)] : null],
  ]);
  const title = isOneOfSeveral ? `Retention in broker group ${share.broker_group}` : "Retention";
  return panel([title, usageBadges(usage)], about, share.hold_explanation && note(share.hold_explanation));
}

export function largestTopics({ largest_topics: usages }) {
  const entry = (usage, index) => [index > 0 && ", ", topicLink(usage.name), ` ${size(usage.size_bytes)}`, usageBadges(usage)];
  return usages.length > 0 && note("Largest on disk: ", usages.map(entry));
}
