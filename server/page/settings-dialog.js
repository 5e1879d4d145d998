// The dialog of settings. Only Save changes anything, and then only the fields that were edited.

import { byId } from "./dom.js";
import { key, keyEvents, setKey } from "./key.js";
import { SAMPLING, saveSettings, setting, settingsEvents } from "./settings.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const unedited = new Map();

export function openSettings() {
  fields.forEach(fill);
  dialog.showModal();
}

function fill(field) {
  field.value = field.name === "key" ? key : setting(field.name);
  unedited.set(field, field.value);
}

const isEdited = (field) => field.value !== unedited.get(field);

function showChanges() {
  document.documentElement.dataset.theme = setting("theme");
  fields.filter((field) => !isEdited(field)).forEach(fill);
}

form.addEventListener("submit", () => {
  const { key: newKey, ...values } = Object.fromEntries(fields.filter(isEdited).map(({ name, value }) => [name, value]));
  saveSettings(values);
  if (newKey !== undefined) setKey(newKey);
});

byId("reset-settings").addEventListener("click", () => {
  for (const name of ["system", ...SAMPLING]) form.elements[name].value = "";
});
byId("cancel-settings").addEventListener("click", () => dialog.close());
byId("open-settings").addEventListener("click", openSettings);
settingsEvents.addEventListener("change", showChanges);
keyEvents.addEventListener("change", showChanges);
showChanges();
