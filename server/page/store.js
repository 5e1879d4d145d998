// Keeps chats in IndexedDB, and tells other tabs of each change.
//
// A chat is many small records, each found by its `chat` and its `key`, so two tabs add to one chat and overwrite
// nothing. A record that cannot be written stays in memory, and is tried again with every later one of its chat.

// Of the records' layout, here and in an export. chats.js describes it.
export const VERSION = 1;

const tabs = new BroadcastChannel("precast.chats");
const unsaved = new Map();
const failures = new Map();
// `records` and `erased` come from other tabs. `failure` has the present error, or null once all is saved.
export const storeEvents = new EventTarget();
const announce = (type, detail) => storeEvents.dispatchEvent(new CustomEvent(type, { detail }));

let database = null;
const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("precast", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("records", { keyPath: ["chat", "key"] }).createIndex("key", "key");
  };
  request.onerror = () => reject(request.error);
  request.onsuccess = () => {
    database = request.result;
    // Or a later release, in another tab, could not upgrade it.
    database.onversionchange = () => database.close();
    resolve();
  };
});

async function transact(mode, action) {
  // With no wait once it is open, so that a write begun as the page closes is still made.
  if (!database) await opened;
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("records", mode);
    const request = action(transaction.objectStore("records"));
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
    // Committed by hand, a read of a large record can complete in Chromium before it has its result.
    if (mode === "readwrite") transaction.commit();
  });
}

const wholeOf = (chat) => IDBKeyRange.bound([chat], [chat, []]);

export const readAll = (key) => transact("readonly", (records) => records.index("key").getAll(key));
export const readChat = (chat) => transact("readonly", (records) => records.getAll(wholeOf(chat)));

// A record with `removed` deletes the one that has its key.
export function write(chat, records) {
  if (!unsaved.has(chat)) unsaved.set(chat, new Map());
  for (const record of records) unsaved.get(chat).set(record.key, record);
  tabs.postMessage({ type: "records", detail: { chat, records } });
  return flush(chat);
}

export async function erase(chat) {
  forget(chat);
  tabs.postMessage({ type: "erased", detail: chat });
  if (database) await transact("readwrite", (records) => records.delete(wholeOf(chat)));
  await retry();
}

export const retry = () => Promise.all([...failures.keys()].map(flush));

// All of a chat's unsaved records go in one transaction, so a draft is never cleared unless its message is kept.
async function flush(chat) {
  const pending = unsaved.get(chat);
  const batch = [...pending.values()];
  try {
    await transact("readwrite", (records) => {
      for (const record of batch) record.removed ? records.delete([chat, record.key]) : records.put(record);
    });
    for (const record of batch) if (pending.get(record.key) === record) pending.delete(record.key);
    noteFailure(chat, null);
  } catch (error) {
    if (unsaved.get(chat) === pending) noteFailure(chat, error ?? new Error("The write was aborted."));
  }
}

function forget(chat) {
  unsaved.delete(chat);
  noteFailure(chat, null);
}

function noteFailure(chat, error) {
  if (failures.has(chat) === Boolean(error)) return;
  error ? failures.set(chat, error) : failures.delete(chat);
  announce("failure", failures.values().next().value ?? null);
}

tabs.onmessage = ({ data: { type, detail } }) => {
  if (type === "erased") forget(detail);
  announce(type, detail);
};

addEventListener("beforeunload", (event) => {
  if (failures.size) event.preventDefault();
});
