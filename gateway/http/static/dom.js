// Building the page. Text only ever becomes a text node, so nothing in a message can become markup.

export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element[key] = value;
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

// Make `parent` hold `children`, touching only what differs, so that focus, selection and scrolling survive.
export function patch(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof Text) {
      if (old.data !== next.data) old.data = next.data;
    } else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      for (const handler of ["onclick", "onpointermove", "onpointerleave"]) old[handler] = next[handler];
      patch(old, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const href = (page, query) => `#/${page}${query ? `?${new URLSearchParams(query)}` : ""}`;
export const link = (text, page, query) => h("a", { href: href(page, query) }, text);
export const topicLink = (name) => name && link(name, "topic", { name });
export const groupLink = (name) => link(name, "group", { name });
export const messageLink = (id) => h("a.mono", { href: href("message", { id }) }, id);
export const note = (...text) => h("p.note", null, text);
export const code = (text) => h("code", null, text);
export const empty = (title, ...hint) => h(".empty", null, h("strong", null, title), h("p", null, hint));
export const panel = (title, ...content) => h("section.panel", null, title && h("h2", null, title), content);

const TONES = {
  good: ["leader", "stored", "acknowledged"],
  busy: ["learner", "undecided", "retrying", "scheduled", "in flight"],
  bad: ["unreachable", "parked", "dead", "disk full", "no leader"],
};

export function badge(state) {
  return h(`span.badge.${Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain"}`, null, state);
}

// A column is [heading, row => content, class]. The class "n" is for numbers, and "text" for users' own text.
export function table(columns, rows) {
  const heading = ([title, , kind]) => h("th", { class: kind, scope: "col" }, title);
  const cell = (row) => ([, content, kind]) => h("td", { class: kind }, content(row) ?? h("span.faint", null, "–"));
  const body = rows.map((row) => h("tr", null, columns.map(cell(row))));
  return h(".scroll", null, h("table", null, h("thead", null, h("tr", null, columns.map(heading))), h("tbody", null, body)));
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return h("dl", null, known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

export function tile(title, value, { detail, page, alarm } = {}) {
  const parts = [h("span", null, title), h("strong", null, value ?? "–"), h("small", null, detail)];
  return h(`${page ? "a" : "div"}.tile${alarm ? ".alarm" : ""}`, { href: page && href(page) }, parts);
}

let toastTimer;

export function toast(text, tone = "good") {
  const box = document.getElementById("toast");
  patch(box, h(`.${tone}`, null, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(box), tone === "good" ? 6000 : 20000);
}

export function confirmed(question, answer) {
  const choice = (name, value, text) => h(name, { onclick: () => dialog.close(value) }, text);
  const choices = h(".actions", null, choice("button", "", "Cancel"), choice("button.primary", "yes", answer));
  const dialog = h("dialog", null, h("p", null, question), choices);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
