// The controls with which people ask.

import { h, href, hrefHere, refresh } from "./dom.js";

export function filterBox(query, label) {
  const oninput = ({ target }) => {
    const now = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
    history.replaceState(null, "", hrefHere({ ...now, filter: target.value.trim(), after: null }));
    refresh();
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, value: query.filter, oninput });
}

// Each choice is [label, address, whether it is the current one].
export function tabs(choices) {
  return h(".tabs", null, choices.map(([label, to, isOn]) => h("a", { href: to, "aria-current": isOn && "true" }, label)));
}

const field = (name, label, value, type = "text") =>
  h("input", { name, type, value, placeholder: label, "aria-label": label, required: "", spellcheck: "false", autocapitalize: "off" });

function form(page, label, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    // A key may really end in a space, which a name or an id never does.
    const values = [...new FormData(event.target)].map(([name, value]) => [name, name === "key" ? value : value.trim()]);
    location.hash = href(page, Object.fromEntries(values));
    refresh();
  };
  return h("form", { onsubmit }, fields, h("button.primary", null, label));
}

export function keySearch({ topic, key }, { topicIsFixed } = {}) {
  return form("search", "Find by key", field("topic", "Topic", topic, topicIsFixed ? "hidden" : "text"), field("key", "Key", key));
}

export const idSearch = ({ id }) => form("message", "Show by id", field("id", "Message id", id));
