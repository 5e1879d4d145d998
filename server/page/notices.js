// The lines above the message box: `error`, `storage` and `news`.

import { button, byId, element } from "./dom.js";

// `actions` maps a button's label to what it does. With no text, the line goes.
export function notify(id, text = "", actions = {}) {
  const line = byId(id);
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  // What is unsaved stays in sight until it is saved.
  if (id !== "storage") {
    buttons.push(Object.assign(button("×", () => notify(id)), { ariaLabel: "Dismiss", className: "quiet" }));
  }
  line.replaceChildren(...(text ? [element("p", {}, text), ...buttons] : []));
}
