// The draft's images, from the button, a paste or a drop.

import { button, byId, element } from "./dom.js";
import { readImage, thumbnail } from "./images.js";
import { canSee, chosenModel, modelEvents } from "./models.js";
import { notify } from "./notices.js";

const chooser = byId("files");
let chat = null;
let shown = null;

export function showAttachments(opened) {
  chat = opened;
  const record = chat.records.get("attachments");
  if (record === shown) return;
  shown = record;
  byId("attachments").replaceChildren(...chat.draft.images.map(removable));
}

function removable(image) {
  const remove = () => {
    chat.saveDraft({ key: "attachments", images: chat.draft.images.filter((each) => each !== image) });
    byId("prompt").focus();
  };
  const cross = Object.assign(button("×", remove), { className: "remove", ariaLabel: `Remove ${image.name}` });
  return element("li", {}, thumbnail(image), cross);
}

async function attach(files) {
  if (!canSee()) return notify("error", `${chosenModel()?.id ?? "This model"} cannot see images.`);
  const target = chat;
  const results = await Promise.allSettled(files.map(readImage));
  const images = results.flatMap(({ value }) => value ?? []);
  if (images.length) target.saveDraft({ key: "attachments", images: [...target.draft.images, ...images] });
  notify("error", results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = "";
});

byId("prompt").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet or a word processor puts a picture of the text beside the text. A file manager puts the file's name.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    // Or the browser would leave the page to show the file.
    event.preventDefault();
    byId("composer").classList.toggle("dropping", type === "dragover" && canSee());
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}

modelEvents.addEventListener("change", () => (byId("attach").hidden = !canSee()));
