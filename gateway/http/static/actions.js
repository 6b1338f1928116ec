// The buttons that change something.

import { confirmed } from "./dialog.js";
import { button, redraw, refresh } from "./dom.js";
import { sentence } from "./format.js";
import { newNoticeId, notify, outcomeUnknown } from "./notices.js";
import { Failure, post } from "./session.js";

// After an action its buttons stay disabled this long, while the list catches up.
const REST_MS = 1500;

const busySubjects = new Set();

// An action has:
//   `call` and `query`, for the broker
//   `subject`, which names what it acts on. All buttons with that subject are disabled while it is under way
//   `doing`, such as "Redriving X", and `done(result)`, for its notice
//   `ask()`, if it is to be confirmed, which gives `{question, details}`
export function actionButton(label, action) {
  const attributes = { "data-key": `${label} ${action.subject}`, disabled: busySubjects.has(action.subject) && "" };
  return button("button", attributes, label, async () => {
    if (busySubjects.has(action.subject)) return;
    setBusy(action.subject, true);
    const isWanted = !action.ask || (await isConfirmed(label, action));
    if (isWanted) await perform(action);
    setTimeout(() => setBusy(action.subject, false), isWanted ? REST_MS : 0);
  });
}

function setBusy(subject, isBusy) {
  if (isBusy) busySubjects.add(subject);
  else busySubjects.delete(subject);
  redraw();
}

async function isConfirmed(label, { ask, doing }) {
  const address = location.hash;
  try {
    const { question, details } = await ask();
    return location.hash === address && (await confirmed(question, details, label));
  } catch (failure) {
    if (!(failure instanceof Failure)) throw failure;
    notify(newNoticeId(), "refused", `${doing} was not begun. ${sentence(failure.message)}`);
    return false;
  }
}

// Each attempt has a notice of its own, since one that is refused says nothing of an earlier one that may yet take effect.
async function perform({ call, query, doing, done }) {
  const id = newNoticeId();
  notify(id, "pending", doing);
  redraw();
  try {
    notify(id, "done", done(await post(call, query)));
  } catch (failure) {
    if (failure.isRefusal) notify(id, "refused", `${doing} had no effect. ${sentence(failure.message)}`);
    else notify(id, "unknown", `${outcomeUnknown(doing)} ${sentence(failure.message)}`);
  }
  refresh();
}
