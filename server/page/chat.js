// Starts the page, and opens the chat that the address names.

import { chatEvents, chatOf, isId, loadList, newId } from "./chats.js";
import { showComposer } from "./composer.js";
import { byId, hasKeyboard } from "./dom.js";
import { keyEvents } from "./key.js";
import { modelEvents, preferModel, refreshModels } from "./models.js";
import { notify } from "./notices.js";
import { markInSidebar } from "./sidebar.js";
import { retry, storeEvents } from "./store.js";
import { redrawTranscript, showTranscript } from "./transcript.js";
import { exportAll } from "./transfer.js";

const DOUBLE_CLICK_MS = 350;

let current = null;
let lastClick = { at: -Infinity };

async function open() {
  if (!isId(location.hash.slice(1))) history.replaceState(null, "", `#${newId()}`);
  const chat = chatOf(location.hash.slice(1));
  await chat.load();
  if (location.hash !== `#${chat.id}`) return;
  if (current) notify("error");
  current = chat;
  showTranscript(chat);
  showComposer(chat);
  markInSidebar(chat);
  showTitle();
  preferModel(chat.branch.findLast(({ recipe }) => recipe)?.recipe.model);
  if (hasKeyboard() && byId("key-form").hidden) byId("prompt").focus();
}

function showTitle() {
  document.title = current?.head?.leaf ? `${current.title} · precast` : "precast";
}

function showStoreFailure(error) {
  const causes = {
    QuotaExceededError: "The browser's store is full. Delete some chats to make room.",
    VersionError: "A later precast saved the chats in this browser, and this one leaves them alone.",
  };
  const cause = error && (causes[error.name] ?? `The browser does not let this page save chats (${error.name}).`);
  const actions = { "Export all": exportAll, "Try again": retry };
  notify("storage", error ? `${cause} What is new is kept only while this tab is open.` : "", actions);
}

// The second click of a pair would land on whatever the first has put there, as Stop is put in place of Send.
function ignoreSecondClick(event) {
  const button = event.target.closest("button");
  // Not every browser counts taps in `detail`.
  const isSoonAfter = button === lastClick.button && event.timeStamp - lastClick.at < DOUBLE_CLICK_MS;
  const isSecond = event.detail > 1 || (event.pointerType === "touch" && isSoonAfter);
  lastClick = { button, at: event.timeStamp };
  if (button && !button.closest(".versions") && isSecond) {
    event.preventDefault();
    event.stopPropagation();
  }
}

chatEvents.addEventListener("change", ({ detail: chat }) => {
  if (chat !== current) return;
  if (chat.erased) return location.hash === `#${chat.id}` && location.replace(`#${newId()}`);
  redrawTranscript();
  showComposer(chat);
});
chatEvents.addEventListener("list", showTitle);
modelEvents.addEventListener("change", redrawTranscript);
keyEvents.addEventListener("change", refreshModels);
storeEvents.addEventListener("failure", ({ detail }) => showStoreFailure(detail));
addEventListener("unhandledrejection", ({ reason }) => notify("error", reason?.message));
document.addEventListener("click", ignoreSecondClick, { capture: true });
// Nor may it take the focus from the message box, or the next space that is typed would press the button.
document.addEventListener("mousedown", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());
for (const id of ["new-chat", "new-chat-shortcut"]) byId(id).addEventListener("click", () => (location.hash = newId()));

refreshModels();
await loadList().catch(showStoreFailure);
addEventListener("hashchange", open);
open();
