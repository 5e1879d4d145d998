// Exports chats to a file, and imports them from one.

import { chatOf, isId, listChats, newId } from "./chats.js";
import { element } from "./dom.js";
import { isInlineImage } from "./images.js";
import { VERSION } from "./store.js";

const FORMAT = "precast-chats";

export const exportAll = () => exportChats(listChats(), "precast chats");

export async function exportChats(chats, name) {
  await Promise.all(chats.map((chat) => chat.load()));
  // A piece a chat, since all of them with their images could pass the length that a string may have.
  const pieces = chats.map((chat, at) => (at ? ",\n" : "") + JSON.stringify(describe(chat), null, 1));
  const file = new Blob([`{"format": "${FORMAT}", "version": ${VERSION}, "chats": [\n`, ...pieces, "\n]}\n"]);
  const href = URL.createObjectURL(file);
  element("a", { href, download: `${name.slice(0, 60)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function describe(chat) {
  const messages = chat.below(null).map(({ chat: _, ...message }) => message);
  return { id: chat.id, title: chat.title, updated: chat.head.updated, leaf: chat.head.leaf, draft: chat.draft, messages };
}

// Returns how many chats were added. One that is here already is skipped, or added as a copy if it differs.
export async function importChats(file) {
  const { format, version, chats } = (await file.text().then(JSON.parse).catch(() => null)) ?? {};
  if (format !== FORMAT || !Number.isInteger(version)) throw new Error(`${file.name} is not an export of this page.`);
  if (version > VERSION) throw new Error(`${file.name} comes from a later precast. Upgrade this one to read it.`);
  if (!Array.isArray(chats) || !chats.every(isChat)) throw new Error(`${file.name} is damaged. Nothing was imported.`);
  let added = 0;
  for (const given of chats) {
    let chat = chatOf(given.id);
    await chat.load();
    if (chat.head && holdsAllOf(chat, given)) continue;
    if (chat.head) chat = chatOf(newId());
    const { title, updated, leaf, draft, messages } = given;
    chat.save(
      ...messages,
      { key: "draft", text: draft.content },
      { key: "attachments", images: draft.images },
      { key: "name", text: title },
      { key: "head", title, updated, leaf },
    );
    added += 1;
  }
  return added;
}

function holdsAllOf(chat, { draft, messages }) {
  const hasDraft = !(draft.content || draft.images.length) || JSON.stringify(draft) === JSON.stringify(chat.draft);
  return hasDraft && messages.every(({ key, content }) => chat.records.get(key)?.content === content);
}

const isText = (value) => typeof value === "string";
const areImages = (images) => Array.isArray(images) && images.every((image) => isText(image?.name) && isInlineImage(image.url));

function isChat(chat) {
  if (!isId(chat?.id) || !isText(chat.title) || !Number.isFinite(chat.updated) || !Array.isArray(chat.messages)) return false;
  // Each parent comes before its children, so there is no circle.
  const seen = new Set([null]);
  const isNext = (message) => isMessage(message) && seen.has(message.parent) && !seen.has(message.key) && seen.add(message.key);
  return isText(chat.draft?.content) && areImages(chat.draft.images) && chat.messages.every(isNext) && seen.has(chat.leaf);
}

function isMessage(message) {
  const { key, role, created, content, reasoning = "", error = "", images = [], recipe, timings, removed } = message ?? {};
  return (
    isId(key) &&
    !removed &&
    ["user", "assistant"].includes(role) &&
    [content, reasoning, error].every(isText) &&
    areImages(images) &&
    (!recipe || (isText(recipe.system) && Number.isFinite(recipe.sampling?.seed))) &&
    [created, ...(timings ? ["cache_n", "prompt_n", "predicted_n", "predicted_per_second"].map((name) => timings[name]) : [])].every(Number.isFinite)
  );
}
