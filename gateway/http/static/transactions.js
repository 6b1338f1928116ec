// Transactions that have no decision.

import { actionButton } from "./actions.js";
import { badge, empty, h, href, messageLink, panel, topicLink } from "./dom.js";
import { counted, time } from "./format.js";
import { tabs } from "./forms.js";
import { pagedTable } from "./lists.js";
import { identity, preview } from "./preview.js";
import { get } from "./session.js";

export function decisionButtons(transaction) {
  const { id, topic } = transaction;
  const named = `transaction ${id} of ${topic}`;
  const decision = (call, doing, outcome) => ({ call, query: { id }, subject: id, doing: `${doing} ${named}`, done: () => `The ${named} ${outcome}.` });
  const asking = (verb, effect) => () => ({
    question: `${verb} 1 transaction?`,
    details: [
      identity(transaction, ["Producer group", transaction.producer_group], ["Sent", time(transaction.stored_at)]),
      h("p", null, `Its message will ${effect}. That is final.`),
    ],
  });
  return h(".actions", null, [
    transaction.state === "parked" && actionButton("Resume", decision("resume", "Resuming", "will be checked again")),
    actionButton("Commit", { ...decision("commit", "Committing", "is committed"), ask: asking("Commit", "be delivered") }),
    actionButton("Roll back", { ...decision("rollback", "Rolling back", "is rolled back"), ask: asking("Roll back", "never be delivered") }),
  ]);
}

const STATES = [["All", undefined], ["Parked", "parked"], ["Undecided", "undecided"]];

export const transactions = {
  title: () => "Transactions",
  alarm: ({ totals }) => totals.parked,
  everyMs: 2000,
  controls: (query) => tabs(STATES.map(([label, state]) => [label, href("transactions", { state }), state === query.state])),
  load: ({ state, after }) => get("transactions", { state, after }),
  draw(cluster, query, listing) {
    const columns = [
      ["Transaction", (row) => [messageLink(row.id), h("small", null, time(row.stored_at))], "nowrap"],
      ["State", (row) => [badge(row.state), h("small", null, counted(row.checks, "check"))], "nowrap"],
      ["Topic", (row) => [topicLink(row.topic), h("small", null, `from ${row.producer_group}`)], "name"],
      ["Message", preview, "text"],
      ["", decisionButtons, "do"],
    ];
    const none = empty(`No ${query.state ?? "open"} transactions`, "One is listed here until it is committed or rolled back.");
    return panel(null, pagedTable({ name: "transactions", columns, key: (row) => row.id }, listing, { cluster, query, none }));
  },
};
