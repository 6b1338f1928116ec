// Live line charts, of what this page has seen in the last minutes.

import { h, redraw } from "./dom.js";
import { clock, compact, number, rate } from "./format.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [190, 50, 14, 10, 24];
const SPANS_MS = [60000, 120000, 300000, 900000];
const GAP_MS = 5000;

const histories = new Map();
const pointers = new Map(); // by a chart's title, where the pointer is over it

// Add a point to a series and return all its points. A value of null is a gap.
function record(name, at, value) {
  for (const [key, points] of histories) if (points.at(-1).at < at - SPANS_MS.at(-1)) histories.delete(key);
  const points = (histories.get(name) ?? []).filter((point) => point.at >= at - SPANS_MS.at(-1));
  if (!points.length || points.at(-1).at < at) points.push({ at, value });
  histories.set(name, points);
  return points;
}

// Record the rates and the lag of some totals. A total that lacks a broker group's part is a gap, not a fall.
export function recordAll(name, { at, isPartial }, totals) {
  const series = (field) => record(`${name} ${field}`, at, isPartial ? null : totals[field]);
  return { appended: series("append_rate"), consumed: series("consume_rate"), lag: series("lag") };
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children.flat());
  return element;
}

// A quarter of it is a round number.
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 4) / 4));
  return 4 * power * [1, 2, 3, 5, 10].find((step) => 4 * power * step >= most);
}

function runsOf(points) {
  const runs = [];
  points.forEach((point, index) => {
    const before = points[index - 1];
    if (point.value == null) return;
    if (before?.value == null || point.at - before.at > GAP_MS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

// Each line is {name, points, tone}. Two charts share a row if the page is wide enough.
function chart(title, lines, format) {
  const pageWidth = document.getElementById("page").clientWidth;
  const width = (pageWidth > 760 ? (pageWidth - 16) / 2 : pageWidth) - 34;
  const points = lines.flatMap((line) => line.points);
  const [first, end] = [lines[0].points[0].at, lines[0].points.at(-1).at];
  const span = SPANS_MS.find((ms) => ms >= end - first) ?? SPANS_MS.at(-1);
  const top = ceiling(Math.max(...points.map((point) => point.value ?? 0)));
  const x = (at) => +(width - RIGHT - ((end - at) / span) * (width - LEFT - RIGHT)).toFixed(1);
  const y = (value) => +(HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM)).toFixed(1);
  const grid = [0, 1, 2, 3, 4].flatMap((step) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y((top * step) / 4)}H${width - RIGHT}` }),
    svg("text", { x: LEFT - 8, y: y((top * step) / 4) + 4, "text-anchor": "end" }, compact((top * step) / 4)),
  ]);
  const times = ["start", "middle", "end"].map((anchor, step) => {
    const at = end - span + (span * step) / 2;
    return svg("text", { x: x(at), y: HEIGHT - 5, "text-anchor": anchor }, clock(at) + (step === 2 ? " UTC" : ""));
  });
  const paths = lines.flatMap(({ points, tone }) =>
    runsOf(points).flatMap((run) => {
      const d = `M${run.map((point) => `${x(point.at)} ${y(point.value)}`).join("L")}h0`;
      const area = `${d}V${y(0)}H${x(run[0].at)}Z`;
      return [svg("path", { class: `area ${tone}`, d: area }), svg("path", { class: `line ${tone}`, d })];
    }),
  );

  const distance = (point) => Math.abs(x(point.at) - pointers.get(title));
  const picked = pointers.has(title) ? lines[0].points.reduce((a, b) => (distance(b) < distance(a) ? b : a)).at : end;
  const cursor = pointers.has(title) ? svg("path", { class: "cursor", d: `M${x(picked)} ${TOP}V${y(0)}` }) : [];
  const legend = lines.map(({ name, points, tone }) =>
    h(`span.key.${tone}`, null, `${name} `, h("b", null, format(points.find((p) => p.at === picked)?.value) ?? "–")),
  );
  const drawing = svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title }, grid, times, paths, cursor);
  const point = (event) => {
    if (event.type === "pointerleave") pointers.delete(title);
    else pointers.set(title, event.clientX - event.currentTarget.getBoundingClientRect().left);
    redraw();
  };
  drawing.onpointermove = drawing.onpointerleave = point;
  const when = pointers.has(title) && h("span.faint", null, clock(picked));
  return h("section.panel.chart", null, h("header", null, h("h2", null, title), when, legend), drawing);
}

export function rateAndLag({ appended, consumed, lag }) {
  const rates = [{ name: "In", points: appended, tone: "first" }, { name: "Consumed", points: consumed, tone: "second" }];
  const owed = [{ name: "Owed", points: lag, tone: "third" }];
  return h(".pair", null, chart("Messages a second", rates.filter((line) => line.points), rate), chart("Lag", owed, number));
}
