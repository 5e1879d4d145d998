// Chats. Each is a tree of messages, in which an edit or another answer is a sibling of what it replaces.
//
// A chat's records, by key:
//   head         title, updated, and the `leaf` that ends the branch on show
//   name         text, if the user gave one
//   draft        text
//   attachments  images of the draft, each a name and a data URL
//   edit         the message that is being edited, and its text so far
//   any other    a message: role, parent, created, content and images. An answer also has reasoning, the `recipe`
//                that makes it again, a status (unfinished, done, stopped or failed), and finish, timings or error.
// A record is never changed, only replaced.

import * as store from "./store.js";

const chats = new Map();
// `change` has a chat as its detail. `list` says that the list of chats looks different.
export const chatEvents = new EventTarget();

export function newId() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const isId = (value) => typeof value === "string" && /^[0-9a-f]{16}$/.test(value);
export const newMessage = (fields) => ({ ...fields, key: newId(), created: Date.now() });
export const listChats = () => [...chats.values()].filter((chat) => chat.head).sort((a, b) => b.head.updated - a.head.updated);

export function chatOf(id) {
  if (!chats.has(id)) chats.set(id, new Chat(id));
  return chats.get(id);
}

export async function loadList() {
  for (const record of (await Promise.all(["head", "name"].map(store.readAll))).flat()) {
    chatOf(record.chat).hold([record]);
  }
}

const byAge = (a, b) => a.created - b.created || a.key.localeCompare(b.key);

class Chat {
  records = new Map();
  erased = false;
  // The answer that this tab is getting: its `key`, `stop` and `progress`.
  run = null;
  #loaded = null;

  constructor(id) {
    this.id = id;
  }

  get head() {
    return this.records.get("head");
  }

  get title() {
    return this.records.get("name")?.text || this.head?.title || "New chat";
  }

  get draft() {
    return { content: this.records.get("draft")?.text ?? "", images: this.records.get("attachments")?.images ?? [] };
  }

  get messages() {
    return [...this.records.values()].filter((record) => record.role);
  }

  get branch() {
    return this.branchTo(this.head?.leaf);
  }

  branchTo(key) {
    const branch = [];
    for (let message = this.records.get(key); message; message = this.records.get(message.parent)) branch.push(message);
    return branch.reverse();
  }

  // The versions of each message, oldest first, by their parent.
  get versions() {
    return Map.groupBy(this.messages.sort(byAge), (message) => message.parent);
  }

  // All that follows the message `key`, or the whole chat for null. Each message comes after its parent.
  below(key) {
    const versions = this.versions;
    const found = [...(versions.get(key) ?? [])];
    for (const message of found) found.push(...(versions.get(message.key) ?? []));
    return found;
  }

  // It rejects if the store fails, since a chat that seemed empty could be exported or deleted as that.
  load() {
    return (this.#loaded ??= this.head ? this.#read() : Promise.resolve());
  }

  async #read() {
    try {
      const stored = await store.readChat(this.id);
      this.hold(stored.filter(({ key }) => !this.records.has(key)));
    } catch (error) {
      this.#loaded = null;
      throw new Error(`The browser could not read “${this.title}” from its store (${error?.name}). Reload the page.`);
    }
  }

  // Changes what this tab shows, and stores nothing.
  hold(records) {
    for (const record of records) record.removed ? this.records.delete(record.key) : this.records.set(record.key, record);
    chatEvents.dispatchEvent(new CustomEvent("change", { detail: this }));
    if (records.some(({ key }) => key === "head" || key === "name")) chatEvents.dispatchEvent(new Event("list"));
  }

  save(...fields) {
    if (this.erased) return;
    const records = fields.map((each) => ({ ...each, chat: this.id }));
    this.hold(records);
    return store.write(this.id, records);
  }

  setRun(run) {
    this.run = run;
    this.hold([]);
    chatEvents.dispatchEvent(new Event("list"));
  }

  // Saves records, and shows the branch that ends at `leaf`. A chat with nothing in it leaves the list.
  advance(leaf, ...records) {
    this.hold(records);
    const { content, images } = this.branchTo(leaf)[0] ?? this.draft;
    const title = content.trim().slice(0, 100).replace(/\s+/g, " ") || images?.[0]?.name;
    const isEmpty = !title && !this.messages.length;
    this.save(...records, isEmpty ? { key: "head", removed: true } : { key: "head", title, updated: Date.now(), leaf });
  }

  // Until its first message, a chat is listed by its draft.
  saveDraft(...records) {
    this.head?.leaf ? this.save(...records) : this.advance(null, ...records);
  }

  // Shows a version of a message, and what last followed it.
  show(version) {
    const versions = this.versions;
    const leaves = [version, ...this.below(version.key)].filter(({ key }) => !versions.has(key));
    this.save({ ...this.head, leaf: leaves.sort(byAge).at(-1).key });
  }

  erase() {
    this.drop();
    return store.erase(this.id);
  }

  drop() {
    this.erased = true;
    this.run?.stop();
    chats.delete(this.id);
    this.hold([]);
    chatEvents.dispatchEvent(new Event("list"));
  }
}

store.storeEvents.addEventListener("records", ({ detail }) => {
  const chat = chatOf(detail.chat);
  // An answer that this tab is getting stays in sight.
  chat.hold(detail.records.filter(({ key }) => !(chat.run && key === "head")));
});
store.storeEvents.addEventListener("erased", ({ detail }) => chats.get(detail)?.drop());
