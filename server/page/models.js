// The model picker.

import { callForJson } from "./api.js";
import { byId, element } from "./dom.js";
import { notify } from "./notices.js";
import { saveSettings, setting } from "./settings.js";

const POLL_MS = 700;
const STATES = { loaded: "Ready", loading: "Loading…", unloaded: "Not loaded", failed: "Failed to load" };

const picker = byId("model");
const picked = new Set();
let cards = [];
let wanted = setting("model");
let poll = 0;
let complaint = "";
export const modelEvents = new EventTarget();

export const cardOf = (id) => cards.find((card) => card.id === id);
export const chosenModel = () => cardOf(wanted) ?? cards.find(({ state }) => state === "loaded") ?? cards[0];
export const canSee = () => Boolean(chosenModel()?.abilities.includes("vision"));

// Shows a chat's own model, if the server has it. Nothing is loaded until a message is sent.
export function preferModel(id) {
  if (id && (!cards.length || cardOf(id))) wanted = id;
  draw();
}

export async function refreshModels() {
  try {
    const { data } = await callForJson("v1/models");
    // A bundle that cannot be read has no abilities, and is listed for its error.
    const chatting = data.filter(({ abilities }) => abilities.includes("chat") || !abilities.length);
    cards = chatting.length ? chatting : data;
    wanted = chosenModel().id;
    if (complaint && byId("error").textContent.startsWith(complaint)) notify("error");
    complaint = "";
  } catch (error) {
    if (error.status !== 401 && !cards.length) notify("error", (complaint = error.message), { Retry: refreshModels });
  }
  draw();
  clearTimeout(poll);
  if (cards.some(({ state }) => state === "loading")) poll = setTimeout(refreshModels, POLL_MS);
}

// A request may have started a load, or unloaded another model for it.
export function refreshModelsSoon() {
  clearTimeout(poll);
  poll = setTimeout(refreshModels, POLL_MS / 2);
}

const stateOf = ({ id, state }) => (picked.has(id) && state !== "loaded" ? "loading" : state);

function draw() {
  const chosen = chosenModel();
  byId("picker").hidden = !chosen;
  if (!chosen) return;
  const labels = cards.map((card) => (card === chosen ? card.id : `${card.id} · ${STATES[stateOf(card)]}`));
  // Replacing the options would close the list under the user's pointer.
  if (picker.length !== cards.length) picker.replaceChildren(...cards.map(() => element("option", {})));
  cards.forEach(({ id }, at) => Object.assign(picker.options[at], { value: id, text: labels[at] }));
  Object.assign(picker, { value: chosen.id, disabled: cards.length === 1 });
  const state = stateOf(chosen);
  Object.assign(byId("model-state"), { className: state, textContent: STATES[state], title: chosen.error ?? "" });
  modelEvents.dispatchEvent(new Event("change"));
}

picker.addEventListener("change", async () => {
  const id = (wanted = picker.value);
  notify("error");
  saveSettings({ model: id });
  picked.add(id);
  draw();
  try {
    // The least that makes the server load a model.
    await callForJson(`tokenizer_info?model=${encodeURIComponent(id)}`);
  } catch (error) {
    if (wanted === id && error.status !== 401) notify("error", error.message);
  }
  await refreshModels();
  picked.delete(id);
  draw();
});

addEventListener("focus", refreshModels);
