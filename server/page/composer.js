// The message box, and the button that sends or stops.

import { answer, newRecipe } from "./answers.js";
import { showAttachments } from "./attachments.js";
import { chatOf, newId, newMessage } from "./chats.js";
import { byId, fitToText, hasKeyboard, submitOnEnter } from "./dom.js";
import { notify } from "./notices.js";
import { openSettings } from "./settings-dialog.js";
import { SAMPLING } from "./settings.js";

// A click this soon after an answer has ended by itself was meant for Stop.
const AIMING_MS = 400;

const field = byId("prompt");
const sendButton = byId("send");
let chat = null;
let draft = null;
let endedAt = -Infinity;

export function showComposer(opened) {
  // What was typed while the page was starting.
  const early = chat ? "" : field.value;
  const stored = opened.records.get("draft");
  if (opened !== chat || stored !== draft) {
    if (field.value !== opened.draft.content) field.value = opened.draft.content;
    fitToText(field);
  }
  if (opened === chat && !chat.run && sendButton.textContent === "Stop" && field.value) endedAt = performance.now();
  [chat, draft] = [opened, stored];
  const label = chat.run ? "Stop" : "Send";
  if (sendButton.textContent !== label) sendButton.textContent = label;
  showAttachments(chat);
  if (early) chat.saveDraft({ key: "draft", text: chat.draft.content + early });
}

const draftRecords = ({ content, images }) => [{ key: "draft", text: content }, { key: "attachments", images }];
const NO_DRAFT = draftRecords({ content: "", images: [] });

async function send() {
  if (!chat || chat.run || !(chat.draft.content.trim() || chat.draft.images.length)) return;
  const target = chat;
  const question = newMessage({ role: "user", parent: chat.head?.leaf ?? null, ...chat.draft });
  notify("error");
  notify("news");
  const { message, error } = await answer(target, question.key, newRecipe(), { records: [question, ...NO_DRAFT] });
  // Left in the chat, a message that is refused would fail every later one too.
  if ([400, 401, 413].includes(error?.status) && target === chat) giveBack(question, message, error);
}

function giveBack(question, reply, error) {
  const content = [question.content, chat.draft.content].filter(Boolean).join("\n");
  const images = [...question.images, ...chat.draft.images];
  const removals = [question, reply].map(({ key }) => ({ key, removed: true }));
  chat.advance(question.parent, ...removals, ...draftRecords({ content, images }));
  if (error.status === 401) return;
  const actions = error.fitsNewChat ? { "Move this message to a new chat": moveDraft } : {};
  notify("error", error.message, SAMPLING.includes(error.param) ? { Settings: openSettings } : actions);
}

function moveDraft() {
  const next = chatOf(newId());
  next.saveDraft(...draftRecords(chat.draft));
  chat.saveDraft(...NO_DRAFT);
  location.hash = next.id;
}

field.addEventListener("input", () => chat?.saveDraft({ key: "draft", text: field.value }));
submitOnEnter(field, send);

sendButton.addEventListener("click", (event) => {
  if (chat?.run) chat.run.stop();
  else if (event.timeStamp - endedAt > AIMING_MS) send();
  if (hasKeyboard()) field.focus();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) chat?.run?.stop();
});
