// The API key, and the field that asks for it. Open tabs share it, and it is gone when the last one closes.

import { byId } from "./dom.js";

const form = byId("key-form");
const tabs = new BroadcastChannel("precast.key");
export const keyEvents = new EventTarget();
export let key = "";

// A browser that forbids storage throws on any access to it.
try {
  key = (sessionStorage.getItem("precast.key") ?? "").trim();
} catch {}

// No server has any other key, and a header could not carry one.
export const isSendable = () => /^[!-~]+$/.test(key);

export function setKey(value) {
  adopt(value.trim());
  tabs.postMessage({ key });
}

// Shows the field, and returns why.
export function askForKey() {
  let reason = key ? "The key is wrong." : "This server needs an API key.";
  if (key && !isSendable()) reason += " It has a space, or an invisible or non-Latin character.";
  form.querySelector("p").textContent = reason;
  if (form.hidden) {
    form.hidden = false;
    if (!byId("prompt").value) form.elements.key.focus();
  }
  return reason;
}

function adopt(value) {
  key = value;
  try {
    sessionStorage.setItem("precast.key", key);
  } catch {}
  if (form.contains(document.activeElement)) byId("prompt").focus();
  form.hidden = true;
  form.reset();
  keyEvents.dispatchEvent(new Event("change"));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(form.elements.key.value);
});

tabs.onmessage = ({ data }) => {
  if ("key" in data && data.key !== key) adopt(data.key);
  if (data.wanted && key) tabs.postMessage({ key });
};
if (!key) tabs.postMessage({ wanted: true });
