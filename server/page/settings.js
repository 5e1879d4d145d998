// Settings, each under its own name in localStorage, so that a tab writes only those that it changes.

import { notify } from "./notices.js";

const unsaved = new Map();
export const settingsEvents = new EventTarget();
export const SAMPLING = [
  ...["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"],
  ...["max_tokens", "reasoning_budget", "seed"],
];

export function setting(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(`precast.${name}`) ?? "";
  } catch {
    return "";
  }
}

export function saveSettings(values) {
  for (const [name, value] of Object.entries(values)) {
    try {
      localStorage.setItem(`precast.${name}`, value);
      unsaved.delete(name);
    } catch {
      unsaved.set(name, value);
      notify("error", "The browser's store is full or forbidden, so these settings last only until this tab closes.");
    }
  }
  settingsEvents.dispatchEvent(new Event("change"));
}

// The fields of a request that the user has set.
export function sampling() {
  return Object.fromEntries(SAMPLING.filter(setting).map((name) => [name, Number(setting(name))]));
}

addEventListener("storage", ({ key }) => {
  unsaved.delete(key?.replace("precast.", ""));
  settingsEvents.dispatchEvent(new Event("change"));
});
