// The branch of the open chat that is on show.

import { byId, onNextFrame } from "./dom.js";
import { follow, stay } from "./follow.js";
import { MessageView } from "./message.js";

const log = byId("log");
let views = new Map();
let chat = null;
let run = null;

export function showTranscript(opened) {
  [chat, views] = [opened, new Map()];
  draw();
  follow();
}

export const redrawTranscript = onNextFrame(() => chat && draw());

function draw() {
  const [versions, focused] = [chat.versions, document.activeElement];
  const place = [...log.children].indexOf(focused.closest("article"));
  const roots = chat.branch.map((message) => {
    if (!views.has(message.key)) views.set(message.key, new MessageView(chat, message));
    views.get(message.key).update(message, versions.get(message.parent));
    return views.get(message.key).root;
  });
  const same = roots.findLastIndex((root, at) => root === log.children[at]) + 1;
  while (log.children.length > same) log.lastChild.remove();
  log.append(...roots.slice(same));

  // The arrow that was pressed has left with its version, and hands the focus to the one in its place.
  if (!focused.isConnected && focused.closest(".versions")) {
    const arrows = [...(roots[place]?.querySelectorAll(".versions button:enabled") ?? [])];
    (arrows.find((arrow) => arrow.dataset.action === focused.dataset.action) ?? arrows[0])?.focus();
    stay();
  }
  if (chat.run && chat.run !== run) follow();
  run = chat.run;
}
