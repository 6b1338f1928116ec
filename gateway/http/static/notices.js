// What has happened: the outcomes of actions, changes of leader, and this page's move. They go along with the login.

import { badge, button, h, patch, toneOf } from "./dom.js";
import { clock } from "./format.js";
import { recall, remember } from "./session.js";

// A notice in any other state stays until it is dismissed.
const LIFETIMES_MS = { done: 15000, changed: 300000 };
const MAX_DONE = 3;

export const outcomeUnknown = (what) => `${what} may or may not take effect. Check before you repeat it.`;
export const newNoticeId = () => String(Math.random());

let notices = null; // each has `id`, `state` and `text`

function current() {
  if (notices === null) {
    const { notices: earlier, movedFrom } = recall();
    notices = [];
    for (const { id, state, text } of Array.isArray(earlier) ? earlier : []) {
      // The page that waited for the answer has gone.
      if (state === "pending") notify(id, "unknown", outcomeUnknown(text));
      else notify(id, state, text);
    }
    if (movedFrom) notify("moved", "changed", `This page has moved here from broker ${movedFrom}, which stopped serving it.`);
    remember({ movedFrom: null });
  }
  return notices;
}

function keep(kept) {
  notices = kept;
  remember({ notices });
}

// It replaces the notice that has the same id.
export function notify(id, state, text) {
  const all = [...current().filter((notice) => notice.id !== id), { id, state, text, since: performance.now() }];
  const oldestDone = all.filter((notice) => notice.state === "done").slice(0, -MAX_DONE);
  keep(all.filter((notice) => !oldestDone.includes(notice)));
}

export function announceNewLeaders({ groups, at }) {
  const leaders = { ...recall().leaders };
  for (const { name, leader } of groups.filter((group) => group.leader)) {
    const key = `leader of ${name}`;
    if (leaders[key] && leaders[key] !== leader) {
      notify(key, "changed", `The leader of broker group ${name} changed from ${leaders[key]} to ${leader}, seen at ${clock(at)} UTC.`);
    }
    leaders[key] = leader;
  }
  remember({ leaders });
}

export function drawNotices(parent) {
  const hasEnded = ({ state, since }) => performance.now() - since > LIFETIMES_MS[state];
  if (current().some(hasEnded)) keep(notices.filter((notice) => !hasEnded(notice)));
  const line = (notice) => {
    const dismiss = () => keep(notices.filter((other) => other !== notice));
    return h(`p.${toneOf(notice.state)}`, { "data-key": notice.id }, [
      badge(notice.state),
      h("span", null, notice.text),
      notice.state !== "pending" && button("button", null, "Dismiss", dismiss),
    ]);
  };
  patch(parent, notices.map(line).reverse()); // the newest first, since a small screen shows only the first few
}
