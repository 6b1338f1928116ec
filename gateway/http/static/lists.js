// Tables, and going through their pages.
//
// A column is [heading, row => content, class]. The class "n" is for numbers, "text" for users' own text, and "do" for
// buttons. A layout is {name, columns, key: row => text}.

import { empty, h, hrefHere, note, redraw } from "./dom.js";
import { number } from "./format.js";

const PAGE_ROWS = 50;
const MAX_HELD_ROWS = 100;
// A finger does not hover, so rows also keep their places for this long after a press.
const PRESS_MS = 1500;

// How a row is marked that the list no longer has. Unless the list is whole, the thing itself may still be there.
const GONE = { class: "gone", title: "No longer in this list" };
const MISSING = { class: "missing", title: "Not known at present, since a broker group does not answer" };

const shownRows = new Map(); // by a layout's name
const firstRows = new Map(); // the same, for the lists that are paged in the browser
const earlierPages = new Map(); // by a page's address, that of the page before it
let pressedAt = -Infinity;

addEventListener("pointerdown", () => (pressedAt = performance.now()));

export function forgetRows() {
  shownRows.clear();
  firstRows.clear();
}

// While a person may be aiming at a row, none moves: one that has gone is struck out, and new ones go at the end.
function steadied({ name, key }, rows) {
  let entries = new Map(rows.map((row) => [key(row), { row }]));
  const isAimedAt = document.querySelector(`[data-key="${name}"]:hover`) || performance.now() - pressedAt < PRESS_MS;
  if (isAimedAt && shownRows.has(name)) {
    const gone = [...shownRows.get(name)].map(([rowKey, { row }]) => [rowKey, { row, isGone: true }]);
    entries = new Map([...new Map([...gone, ...entries])].slice(0, MAX_HELD_ROWS));
  }
  shownRows.set(name, entries);
  return [...entries];
}

// Returns null if there is nothing to show.
export function table(layout, rows, { isPartial } = {}) {
  const heading = ([title, , kind]) => h("th", { class: kind, scope: "col" }, title);
  const line = ([key, { row, isGone }]) => {
    const cell = ([title, content, kind]) => h("td", { class: kind, "data-label": title }, content(row) ?? h("span.faint", null, "–"));
    const element = h("tr", { "data-key": key, ...(isGone && (isPartial ? MISSING : GONE)) }, layout.columns.map(cell));
    if (isGone) for (const control of element.querySelectorAll("button")) control.disabled = true;
    return element;
  };
  const lines = steadied(layout, rows).map(line);
  if (!lines.length) return null;
  const head = h("thead", null, h("tr", null, layout.columns.map(heading)));
  return h(".scroll", { "data-key": layout.name, onpointerleave: redraw }, h("table", null, head, h("tbody", null, lines)));
}

// One page of a list that the broker gives in pages. `none` is shown only if the whole list is known to be empty.
export function pagedTable(layout, { rows, next }, { cluster, query, none }) {
  const whyEmpty = () => {
    if (next) return note("None so far, but there is more to go through.");
    if (cluster.isPartial) return empty("Nothing to show", "Some broker groups do not answer, and may have more.");
    return query.after ? note("There are no more.") : none;
  };
  return [table(layout, rows, cluster) ?? whyEmpty(), pager(query, next)];
}

function pager(query, next) {
  if (!query.after && !next) return null;
  const address = (after) => hrefHere({ ...query, after });
  if (next) earlierPages.set(address(next), address(query.after));
  const step = (label, to) => (to ? h("a", { href: to }, label) : h("span.faint", null, label));
  const steps = [step("First", query.after && address(null)), step("Previous", earlierPages.get(address(query.after))), step("Next", next && address(next))];
  return h(".pager", { "data-key": "pager" }, steps);
}

// A list that the browser has whole.
export function longTable(layout, rows) {
  if (rows.length <= PAGE_ROWS) return table(layout, rows);
  const first = firstRows.get(layout.name) < rows.length ? firstRows.get(layout.name) : 0;
  const step = (label, to) => {
    const go = () => {
      firstRows.set(layout.name, to);
      shownRows.delete(layout.name);
      redraw();
    };
    return h("button", { disabled: (to < 0 || to >= rows.length) && "", onclick: go }, label);
  };
  const shown = rows.slice(first, first + PAGE_ROWS);
  const place = h("span.faint", null, `${number(first + 1)} to ${number(first + shown.length)} of ${number(rows.length)}`);
  return [table(layout, shown), h(".pager", null, place, step("Previous", first - PAGE_ROWS), step("Next", first + PAGE_ROWS))];
}
