// Delayed messages, recurring ones, and the delay levels.

import { actionButton } from "./actions.js";
import { code, empty, facts, h, href, link, messageLink, panel, tile, topicLink } from "./dom.js";
import { duration, number, sum, time } from "./format.js";
import { tabs } from "./forms.js";
import { longTable, pagedTable } from "./lists.js";
import { identity, preview } from "./preview.js";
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

const TABS = [["Waiting", "timers"], ["Recurring", "recurring"], ["Levels", "levels"]];
const timerTabs = (current) => () => tabs(TABS.map(([label, page]) => [label, href(page), page === current]));
const due = (cluster, moment) => moment && [until(cluster, Date.parse(moment)), h("small", null, time(moment))];

function laneTiles(cluster, lanes) {
  const nextMs = Math.min(...lanes.map((lane) => lane.next_due_ms ?? Infinity));
  return h(".tiles", null, [
    tile("Waiting", number(sum(lanes, (lane) => lane.waiting)), { detail: "with consumer groups' retries" }),
    tile("Released", number(sum(lanes, (lane) => lane.released))),
    tile("Next due", nextMs < Infinity ? until(cluster, nextMs) : null),
  ]);
}

export const timers = {
  title: () => "Timers",
  everyMs: 2000,
  controls: timerTabs("timers"),
  load: ({ topic, after }) => get("waiting", { topic, after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Id", (message) => messageLink(message.id), "nowrap"],
      ["Due", (message) => due(cluster, message.due_at), "nowrap"],
      ["Topic", (message) => link(message.topic, "timers", { topic: message.topic }), "name"],
      ["Message", preview, "text"],
      ["", (message) => h(".actions", null, cancelButton(message)), "do"],
    ];
    const none = empty("No delayed messages", "Send one with ", code(`mqcluster produce '${query.topic ?? "greetings"}' hello --delay 5m`));
    const heading = query.topic ? [h("span", null, "Soonest first, in ", topicLink(query.topic)), link("All topics", "timers")] : "Soonest first";
    const list = pagedTable({ name: "waiting", columns, key: (message) => message.id }, listing, { cluster, query, none });
    return [listing.lanes && laneTiles(cluster, listing.lanes), panel(heading, list)];
  },
};

const recurrence = ({ cron, tz, every }) => (cron ? [code(cron), h("small", null, tz)] : `every ${every}`);

function removeButton(schedule) {
  const { name } = schedule;
  const about = [["Name", name], ["Topic", schedule.topic], ["When", recurrence(schedule)], ["Message", preview(schedule)]];
  return actionButton("Remove", {
    call: "remove-schedule",
    query: { name },
    subject: `schedule ${name}`,
    ask: () => ({
      question: "Remove 1 recurring message?",
      details: [facts(about), h("p", null, "It will not be sent again. Those that it has sent stay.")],
    }),
    doing: `Removing the recurring message ${name}`,
    done: () => `The recurring message ${name} is removed.`,
  });
}

export const recurring = {
  under: "timers",
  title: timers.title,
  everyMs: 2000,
  controls: timerTabs("recurring"),
  load: ({ after }) => get("schedules", { after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Name", (row) => row.name, "name"],
      ["Topic", (row) => topicLink(row.topic), "name"],
      ["When", recurrence],
      ["Next", (row) => due(cluster, row.next_at), "nowrap"],
      ["Sent", (row) => number(row.fired), "n"],
      ["Message", preview, "text"],
      ["", (row) => h(".actions", null, removeButton(row)), "do"],
    ];
    const none = empty("No recurring messages", "Add one with ", code("mqcluster schedule add nightly greetings hello --cron '0 3 * * *'"));
    return panel(null, pagedTable({ name: "recurring", columns, key: (row) => row.name }, listing, { cluster, query, none }));
  },
};

export const levels = {
  under: "timers",
  title: timers.title,
  controls: timerTabs("levels"),
  load: () => get("lanes"),
  draw(cluster, query, lanes) {
    const columns = [
      ["Lane", (lane) => (lane.level ? `Level ${lane.level}` : "Exact times and retries")],
      ["Delay", (lane) => duration(lane.delay_ms), "n"],
      ["Waiting", (lane) => number(lane.waiting), "n"],
      ["Released", (lane) => number(lane.released), "n"],
      ["Next due", (lane) => due(cluster, lane.next_due), "n"],
    ];
    return panel(null, longTable({ name: "lanes", columns, key: (lane) => `${lane.level} ${lane.delay_ms}` }, lanes));
  },
};
