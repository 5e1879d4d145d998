// The list of chats.

import { chatEvents, chatOf, listChats } from "./chats.js";
import { byId, counted, element, fromTemplate, onNextFrame } from "./dom.js";
import { notify } from "./notices.js";
import { exportAll, exportChats, importChats } from "./transfer.js";

const DAY_MS = 86_400_000;
const PERIODS = [["Today", 0], ["Yesterday", 1], ["This past week", 7], ["Earlier", Infinity]];

const list = byId("chats");
const search = byId("search");
const narrow = matchMedia("(max-width: 52rem)");
const rows = new WeakMap();
const headings = new Map(PERIODS.map(([name]) => [name, element("li", { className: "period" }, name)]));
let current = null;

export function markInSidebar(chat) {
  current = chat;
  if (narrow.matches) setOpen(false);
  redraw();
}

function setOpen(open) {
  document.body.classList.toggle("listing", open);
  byId("toggle-sidebar").ariaExpanded = open;
  byId("sidebar").inert = !open;
  byId("page").inert = open && narrow.matches;
}

const redraw = onNextFrame(() => {
  const midnight = new Date().setHours(0, 0, 0, 0);
  const periodOf = ({ head }) => PERIODS.find(([, days]) => head.updated >= midnight - days * DAY_MS)[0];
  const words = search.value.toLowerCase().split(/\s+/);
  const all = listChats();
  const found = all.filter(({ title }) => words.every((word) => title.toLowerCase().includes(word)));
  const items = [...Map.groupBy(found, periodOf)].flatMap(([name, chats]) => [headings.get(name), ...chats.map(rowOf)]);
  // Rows that keep their place are left alone, since one may have the focus.
  const kept = new Set(items);
  for (const item of [...list.children]) if (!kept.has(item)) item.remove();
  items.forEach((item, at) => list.children[at] !== item && list.insertBefore(item, list.children[at] ?? null));
  byId("no-chats").textContent = found.length ? "" : all.length ? "No chat has that title." : "Chats are kept in this browser.";
  byId("export-all").disabled = !all.length;
});

function rowOf(chat) {
  if (!rows.has(chat)) rows.set(chat, newRow(chat));
  const row = rows.get(chat);
  const link = row.querySelector("a");
  if (link.title !== chat.title) link.textContent = link.title = chat.title;
  link.ariaCurrent = chat === current ? "page" : null;
  row.classList.toggle("running", Boolean(chat.run));
  row.classList.toggle("draft", !chat.head.leaf);
  return row;
}

// Shows the menu of one row, or of none.
function unfold(row) {
  for (const each of list.querySelectorAll(".row")) {
    each.querySelector(".menu").hidden = each !== row;
    each.querySelector(".more").ariaExpanded = each === row;
  }
}

function newRow(chat) {
  const row = fromTemplate("row-template");
  const [link, name, menu, more] = ["a", "input", ".menu", ".more"].map((selector) => row.querySelector(selector));
  const actions = {
    rename() {
      [link.hidden, name.hidden, name.value] = [true, false, chat.title];
      name.select();
    },
    export: () => exportChats([chat], chat.title),
    delete: () => remove(chat),
  };
  link.href = `#${chat.id}`;
  link.addEventListener("click", () => narrow.matches && setOpen(false));
  more.addEventListener("click", () => unfold(menu.hidden ? row : null));
  menu.addEventListener("click", ({ target }) => {
    more.focus();
    actions[target.dataset.action]?.();
  });
  name.addEventListener("blur", () => {
    if (name.value.trim() !== chat.title) chat.save({ key: "name", text: name.value.trim() });
    [link.hidden, name.hidden] = [false, true];
  });
  name.addEventListener("keydown", (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") name.value = chat.title;
    link.hidden = false;
    link.focus();
  });
  return row;
}

async function remove(chat) {
  await chat.load();
  const [title, records] = [chat.title, [...chat.records.values()]];
  const undo = () => {
    chatOf(chat.id).save(...records);
    notify("news");
  };
  try {
    await chat.erase();
    notify("news", `Deleted “${title}”.`, { Undo: undo });
  } catch (error) {
    notify("error", `The browser could not delete “${title}”. ${error.message}`);
  }
  if (narrow.matches) setOpen(false);
}

byId("import").addEventListener("click", () => byId("import-file").click());
byId("import-file").addEventListener("change", async ({ target }) => {
  const [file] = target.files;
  try {
    const added = await importChats(file);
    notify("error");
    notify("news", added ? `Imported ${counted(added, "chat")}.` : `Every chat of ${file.name} is here already.`);
  } catch (error) {
    notify("error", error.message);
  }
  target.value = "";
  if (narrow.matches) setOpen(false);
});

byId("export-all").addEventListener("click", exportAll);
byId("toggle-sidebar").addEventListener("click", () => {
  setOpen(byId("sidebar").inert);
  if (narrow.matches) byId("new-chat").focus();
});
byId("scrim").addEventListener("click", () => setOpen(false));
byId("sidebar").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || !narrow.matches) return;
  event.stopPropagation();
  setOpen(false);
  byId("toggle-sidebar").focus();
});
document.addEventListener("click", ({ target }) => target.closest(".more") || unfold(null));
search.addEventListener("input", redraw);
chatEvents.addEventListener("list", redraw);
narrow.addEventListener("change", () => setOpen(!narrow.matches));
setOpen(!narrow.matches);
