// Building the page. Text only ever becomes a text node, so nothing in a message can become markup.

import { printable, queryString } from "./format.js";

export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element[key] = value;
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  return present.map((child) => (child instanceof Node ? child : new Text(printable(String(child)))));
}

const keyOf = (node) => node.dataset?.key;

// Make `parent` hold `children`, touching only what differs, so that focus, selection and scrolling survive.
// An element with `data-key` stands for one thing, and is never reused for another.
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const wantedKeys = new Set(wanted.map(keyOf));
  const byKey = new Map();
  for (const old of [...parent.children].filter(keyOf)) {
    if (wantedKeys.has(keyOf(old))) byKey.set(keyOf(old), old);
    else old.remove();
  }
  wanted.forEach((next, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(next) ? byKey.get(keyOf(next)) : here && !keyOf(here) && here;
    byKey.delete(keyOf(next));
    if (!old) parent.insertBefore(next, here);
    else {
      if (old !== here) parent.insertBefore(old, here);
      update(old, next);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, next) {
  if (old.nodeName !== next.nodeName) old.replaceWith(next);
  else if (old instanceof Text) {
    if (old.data !== next.data) old.data = next.data;
  } else {
    for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    for (const handler of ["onclick", "onpointermove", "onpointerleave"]) old[handler] = next[handler];
    patch(old, [...next.childNodes]);
  }
}

export const redraw = () => dispatchEvent(new Event("redraw"));
export const refresh = () => dispatchEvent(new Event("refresh"));

export const href = (page, query) => `#/${page}${queryString(query) && `?${queryString(query)}`}`;
export const hrefHere = (query) => href(location.hash.slice(2).split("?")[0], query);
export const link = (text, page, query) => h("a", { href: href(page, query) }, text);
export const topicLink = (name) => name && link(name, "topic", { name });
export const groupLink = (name) => link(name, "group", { name });
export const messageLink = (id) => h("a.mono", { href: href("message", { id }) }, id);
export const broadcastMember = ({ broadcast }) => (broadcast ? h("span.faint", null, ` as ${broadcast}`) : null);
export const note = (...text) => h("p.note", null, text);
export const code = (text) => h("code", null, text);
export const warning = (...text) => h("span.warn", null, text);
export const empty = (title, ...hint) => h(".empty", null, h("strong", null, title), h("p", null, hint));
export const panel = (title, ...content) => h("section.panel", null, title && h("h2", null, title), content);

// The second click of a double click does nothing, whatever has come under the pointer by then.
export function button(name, attributes, label, act) {
  return h(name, { ...attributes, onclick: (event) => event.detail < 2 && act() }, label);
}

const TONES = {
  good: ["leader", "stored", "acknowledged", "done"],
  busy: ["learner", "undecided", "retrying", "scheduled", "in flight", "pending", "slowed", "held", "rejected", "changed"],
  bad: ["unreachable", "parked", "dead", "disk full", "no leader", "state differs", "refused", "unknown", "silent", "refuses sends"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
export const badge = (state) => h(`span.badge.${toneOf(state)}`, null, state);

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return h("dl", null, known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

export function tile(title, value, { detail, to, alarm } = {}) {
  const parts = [h("span", null, title), h("strong", null, value ?? "–"), h("small", null, detail)];
  return h(`${to ? "a" : "div"}.tile${alarm ? ".alarm" : ""}`, { href: to }, parts);
}
