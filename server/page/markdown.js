// Shows a growing text as Markdown, which the server parses. What it has not parsed is shown as it was written.

import { callForJson } from "./api.js";
import { copy } from "./clipboard.js";
import { patch } from "./dom.js";
import { keyEvents } from "./key.js";

// From one request to the next. A long open block waits longer, so that it takes little from the model's cores.
const PAUSE_MS = 60;
const PAUSE_MS_A_CHARACTER = 0.02;
const TIMEOUT_MS = 10_000;
const RETRY_MS = 2000;
// In place of a timer, while a view waits for its turn or has it.
const QUEUED = -1;

// Views take turns, the newest first, so a long chat opens where it is read and holds one place in the server's queue.
const waiting = new Set();
let working = false;

async function takeTurn(view) {
  waiting.add(view);
  if (working) return;
  working = true;
  await null;
  while (waiting.size) {
    const next = [...waiting].at(-1);
    waiting.delete(next);
    await next.render();
  }
  working = false;
}

export class MarkdownView {
  #text = "";
  #growing = false;
  // The blocks that more text cannot change, and the length of their source. Only what follows is sent again.
  #settled = { blocks: [], length: 0 };
  #shown = null;
  #notBefore = 0;
  #timer = 0;
  #failures = 0;

  constructor(root) {
    this.root = root;
  }

  show(source, growing) {
    const text = source.replace(/\r\n?/g, "\n");
    if (text === this.#text && growing === this.#growing) return;
    [this.#text, this.#growing] = [text, growing];
    if (!this.#shown || this.#failures) this.#showPlain();
    // What has ended waits out no pause. The failures may have been for the answer's own place in a full queue.
    growing ? this.#schedule() : this.#renderSoon();
  }

  #schedule() {
    this.#timer ||= setTimeout(() => this.#renderSoon(), this.#notBefore - performance.now());
  }

  #renderSoon = () => {
    clearTimeout(this.#timer);
    this.#timer = QUEUED;
    takeTurn(this);
  };

  async render() {
    const [text, growing, started] = [this.#text, this.#growing, performance.now()];
    // A finished text goes whole, since a link may be defined far from where it is used.
    const before = growing ? this.#settled : { blocks: [], length: 0 };
    const rest = text.slice(before.length);
    let again = false;
    keyEvents.removeEventListener("change", this.#renderSoon);
    try {
      if (text) this.#accept(before, rest, await callForJson("markdown", { text: rest }, AbortSignal.timeout(TIMEOUT_MS)));
      this.#failures = 0;
      this.#notBefore = started + PAUSE_MS + PAUSE_MS_A_CHARACTER * rest.length;
    } catch (error) {
      this.#notBefore = performance.now() + RETRY_MS * Math.min(2 ** this.#failures++, 30);
      if (this.#shown !== this.#text) this.#showPlain();
      if (error.status === 401) keyEvents.addEventListener("change", this.#renderSoon);
      again = ![400, 401, 404, 413].includes(error.status) && this.root.isConnected;
    }
    this.#timer = 0;
    if (again || (this.#growing && text !== this.#text)) this.#schedule();
  }

  #accept(before, rest, { blocks, lines }) {
    const all = [...before.blocks, ...blocks.map(dressed)];
    // The last block may yet join the one before it, as "2" does when it becomes "2. Item".
    const open = Math.max(blocks.length - 2, 0);
    const length = rest.split("\n", open && lines[open]).reduce((sum, line) => sum + line.length + 1, before.length);
    this.#settled = { blocks: all.slice(0, before.blocks.length + open), length };
    this.#shown = this.#text.slice(0, before.length + rest.length);
    patch(this.root, all);
  }

  #showPlain() {
    const { blocks, length } = this.#settled;
    const rest = this.#text.slice(length);
    patch(this.root, rest ? [...blocks, ["div", { class: "plain" }, rest]] : blocks);
  }
}

function dressed(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...rest] = node;
  const children = rest.map(dressed);
  if (tag === "a") return [tag, { ...attributes, target: "_blank", rel: "noopener noreferrer" }, ...children];
  if (tag === "table") return ["div", { class: "table", tabindex: 0 }, [tag, attributes, ...children]];
  if (tag !== "pre") return [tag, attributes, ...children];
  const button = ["button", { type: "button", class: "quiet copy-code" }, "Copy"];
  const caption = ["figcaption", {}, ["span", {}, attributes.language], button];
  return ["figure", {}, caption, ["pre", { tabindex: 0 }, ["code", {}, ...children]]];
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy-code")) copy(target.closest("figure").querySelector("code").textContent, target);
});
