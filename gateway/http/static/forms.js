// The controls with which people ask and act.

import { confirmed, h, href, toast } from "./dom.js";
import { sentence } from "./format.js";
import { post } from "./session.js";

const refresh = () => dispatchEvent(new Event("refresh"));

export function filterBox(query, label) {
  const oninput = ({ target }) => {
    history.replaceState(null, "", href(location.hash.slice(2).split("?")[0], { filter: target.value.trim() }));
    refresh();
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, value: query.filter, oninput });
}

const field = (name, label, value, type = "text") =>
  h("input", { name, type, value, placeholder: label, "aria-label": label, required: "", spellcheck: "false" });

function form(page, button, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = href(page, new FormData(event.target));
    refresh();
  };
  return h("form", { onsubmit }, fields, h("button.primary", null, button));
}

export function keySearch({ topic, key }, { topicIsFixed } = {}) {
  return form("search", "Find by key", field("topic", "Topic", topic, topicIsFixed ? "hidden" : "text"), field("key", "Key", key));
}

export const idSearch = ({ id }) => form("message", "Show by id", field("id", "Message id", id));

// A button that asks first if it has a `question`, and then tells what `done(result)` says.
export function action(label, name, query, { question, done }) {
  const onclick = async () => {
    if (question && !(await confirmed(question, label))) return;
    try {
      toast(done(await post(name, query)));
    } catch (failure) {
      toast(sentence(failure.message), "bad");
    }
    refresh();
  };
  return h("button", { onclick }, label);
}
