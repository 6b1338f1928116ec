// A message in brief, for a row or a dialog.

import { facts, h } from "./dom.js";

const KEYS_SHOWN = 3;

const chip = (label, text) => text != null && h("span.chip", null, h("i", null, `${label} `), h("bdi", null, text));

export function preview(message) {
  const keys = message.keys.slice(0, KEYS_SHOWN).map((key) => chip("key", key));
  const chips = [chip("tag", message.tag), keys, message.binary && chip("body", "in hexadecimal")];
  return [h(".clamp.mono", null, message.body, message.truncated && "…"), h(".chips", null, chips)];
}

// What a dialog says of the one message that it will act on.
export function identity(message, ...more) {
  return facts([["Id", h("span.mono", null, message.id)], ["Topic", message.topic], ...more, ["Message", preview(message)]]);
}
