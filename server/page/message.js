// One message on the page, and its buttons.

import { answer, newRecipe } from "./answers.js";
import { newMessage } from "./chats.js";
import { copy } from "./clipboard.js";
import { byId, fitToText, fromTemplate, hasKeyboard, patch, submitOnEnter } from "./dom.js";
import { figuresOf, waitingFor } from "./figures.js";
import { thumbnail } from "./images.js";
import { MarkdownView } from "./markdown.js";

export class MessageView {
  #parts = {};
  #drawn = [];

  constructor(chat, message) {
    this.chat = chat;
    this.root = fromTemplate(`${message.role}-template`);
    this.#part(".text").after(fromTemplate("editor-template"));
    this.#part(".actions").prepend(fromTemplate("versions-template"));
    this.root.addEventListener("click", ({ target }) => {
      const button = target.closest("[data-action]");
      if (button) this.#act(button.dataset.action, button);
    });
    this.#listenToEditor();
    if (message.role === "user") {
      this.#part(".images").append(...(message.images ?? []).map(thumbnail));
      this.#part(".text").append(message.content);
    } else {
      this.text = new MarkdownView(this.#part(".text"));
      this.reasoning = new MarkdownView(this.#part(".reasoning"));
      this.#part("details").addEventListener("toggle", () => this.#drawAnswer());
    }
  }

  #part(selector) {
    return (this.#parts[selector] ??= this.root.querySelector(selector));
  }

  update(message, versions) {
    const { run, records } = this.chat;
    const state = [message, versions.length, run, records.get("edit")];
    if (run?.key !== message.key && state.every((each, at) => each === this.#drawn[at])) return;
    [this.#drawn, this.message, this.versions] = [state, message, versions];
    const at = versions.indexOf(message);
    this.#part(".versions").hidden = versions.length < 2;
    this.#part(".versions span").textContent = `${at + 1}/${versions.length}`;
    for (const button of this.root.querySelectorAll("[data-waits]")) button.disabled = Boolean(run);
    this.#part("[data-action=earlier]").disabled ||= at === 0;
    this.#part("[data-action=later]").disabled ||= at === versions.length - 1;
    this.#drawEditor(records.get("edit"));
    if (message.role === "assistant") this.#drawAnswer();
  }

  #drawAnswer() {
    const { content, reasoning = "", status, error, recipe } = this.message;
    const running = this.chat.run?.key === this.message.key;
    const thinking = running && !content;
    this.root.ariaBusy = running;
    this.text.show(content, running || status === "unfinished");

    const details = this.#part("details");
    details.hidden = !reasoning;
    patch(this.#part("summary b"), [thinking ? "Thinking…" : "Reasoning"]);
    patch(this.#part("summary span"), thinking ? [reasoning.slice(-200).trim().split("\n").at(-1).slice(-70)] : []);
    if (details.open) this.reasoning.show(reasoning, thinking);

    const waiting = thinking && !reasoning && waitingFor(this.message, this.chat.run.progress);
    this.#part(".waiting").hidden = !waiting;
    patch(this.#part(".waiting span"), [waiting.text ?? ""]);
    Object.assign(this.#part("progress"), { hidden: !waiting.fraction, value: waiting.fraction ?? 0 });

    this.#part(".failure").hidden = status !== "failed";
    patch(this.#part(".failure p"), error ? [`${content || reasoning ? "The answer broke off" : "No answer came"}. ${error}`] : []);
    this.#part(".figures").textContent = running ? "" : figuresOf(this.message, this.versions);
    this.#part("[data-action=repeat]").hidden = !recipe;
    this.#part("[data-action=repeat] span").textContent = `Seed ${recipe?.sampling.seed}`;
  }

  #drawEditor(edit) {
    const [editor, field] = [this.#part(".editor"), this.#part(".editor textarea")];
    editor.hidden = edit?.message !== this.message.key;
    this.root.classList.toggle("editing", !editor.hidden);
    if (editor.hidden) return;
    if (field.value !== edit.text) field.value = edit.text;
    fitToText(field);
  }

  #listenToEditor() {
    const field = this.#part(".editor textarea");
    field.addEventListener("input", () => this.chat.save({ key: "edit", message: this.message.key, text: field.value }));
    field.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.#act("cancel");
    });
    submitOnEnter(field, () => this.#act("save"));
  }

  #act(action, button) {
    const { chat, message, versions } = this;
    if (action === "copy") return copy(message.content, button);
    if (action === "cancel") chat.save({ key: "edit", removed: true });
    else if (chat.run) return;
    switch (action) {
      case "earlier":
      case "later":
        return chat.show(versions[versions.indexOf(message) + (action === "later" ? 1 : -1)]);
      case "edit":
        chat.save({ key: "edit", message: message.key, text: message.content });
        this.update(message, versions);
        return this.#part(".editor textarea").focus();
      case "save":
        if (!this.#saveEdit(this.#part(".editor textarea").value)) return;
        break;
      case "retry":
      case "regenerate":
        answer(chat, message.parent, newRecipe({ newSeed: action === "regenerate" }));
        break;
      case "repeat":
        answer(chat, message.parent, message.recipe, { repeats: message.key });
    }
    if (hasKeyboard()) byId("prompt").focus();
  }

  #saveEdit(content) {
    const { role, parent, images, reasoning } = this.message;
    if (!content.trim() && !images?.length) return false;
    const version = newMessage({ role, parent, content, images, reasoning });
    const records = [version, { key: "edit", removed: true }];
    if (role === "user") answer(this.chat, version.key, newRecipe(), { records });
    else this.chat.advance(version.key, ...records);
    return true;
  }
}
