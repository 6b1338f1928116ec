// Asking before an action.

import { button, h } from "./dom.js";

export const closeDialog = () => document.querySelector("dialog")?.close();

// Returns whether the person pressed `answer`. What the dialog says is fixed when it opens.
export function confirmed(question, details, answer) {
  const choice = (name, value, label) => button(name, null, label, () => dialog.close(value));
  const choices = h(".actions", null, choice("button", "", "Go back"), choice("button.primary", "yes", answer));
  const dialog = h("dialog", { "aria-label": question }, h("h2", null, question), details, choices);
  closeDialog();
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
