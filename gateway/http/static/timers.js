// Delayed messages.

import { actionButton } from "./actions.js";
import { code, empty, h, panel, tile } from "./dom.js";
import { duration, number, sum, time } from "./format.js";
import { table } from "./lists.js";
import { identity } from "./preview.js";
import { get } from "./session.js";

const until = (cluster, ms) => (ms > cluster.at ? `in ${duration(ms - cluster.at)}` : "now");

export function cancelButton(message) {
  const { id, topic } = message;
  return actionButton("Cancel", {
    call: "cancel",
    query: { id },
    subject: id,
    ask: () => ({
      question: "Cancel 1 delayed message?",
      details: [identity(message, ["Due", time(message.due_at)]), h("p", null, "It will never be delivered. That is final.")],
    }),
    doing: `Cancelling message ${id} of ${topic}`,
    done: () => `Message ${id} of ${topic} is cancelled.`,
  });
}

export const timers = {
  title: () => "Timers",
  load: () => get("timers"),
  draw(cluster, query, { lanes }) {
    const used = lanes.filter((lane) => lane.waiting || lane.released);
    const nextMs = Math.min(...lanes.map((lane) => lane.next_due_ms ?? Infinity));
    const columns = [
      ["Lane", (lane) => (lane.level ? `Level ${lane.level}` : "Exact times and retries")],
      ["Delay", (lane) => duration(lane.delay_ms), "n"],
      ["Waiting", (lane) => number(lane.waiting), "n"],
      ["Released", (lane) => number(lane.released), "n"],
      ["Next due", (lane) => time(lane.next_due_ms), "n"],
    ];
    const levels = lanes.filter((lane) => lane.delay_ms).map((lane) => h("span.level", null, h("small", null, lane.level), duration(lane.delay_ms)));
    const tiles = [
      tile("Waiting", number(sum(lanes, (lane) => lane.waiting))),
      tile("Released", number(sum(lanes, (lane) => lane.released))),
      tile("Next due", nextMs < Infinity ? until(cluster, nextMs) : null),
    ];
    const none = empty("No delayed messages", "Send one with ", code("mqcluster produce greetings hello --delay 5m"));
    const lanesTable = table({ name: "lanes", columns, key: (lane) => `${lane.level} ${lane.delay_ms}` }, used);
    return [h(".tiles", null, tiles), panel(null, lanesTable ?? none), panel("Delay levels", h(".levels", null, levels))];
  },
};
