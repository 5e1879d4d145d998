// Copies text, and says so on the button that asked.

import { element } from "./dom.js";
import { notify } from "./notices.js";

export async function copy(text, button) {
  try {
    await (navigator.clipboard ? navigator.clipboard.writeText(text) : copyByCommand(text));
  } catch {
    return notify("error", "The browser does not let this page copy. Select the text instead.");
  }
  button.dataset.copied = "";
  setTimeout(() => delete button.dataset.copied, 1500);
}

// A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
function copyByCommand(text) {
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!copied) throw new Error("The command was refused.");
}
