// What the model or the user writes only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const log = byId("log");
const scroller = byId("scroller");
const promptField = byId("prompt");
const settings = byId("settings");
const settingsForm = settings.querySelector("form");

let conversation = [];
let running = null;

// The key lasts only as long as the tab. A browser that forbids storage throws on any access to it.
function withStorage(action) {
  try {
    for (const field of settingsForm.querySelectorAll("[name]")) {
      action(field.name === "key" ? sessionStorage : localStorage, `precast.${field.name}`, field);
    }
  } catch {}
}

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

async function call(path, options = {}) {
  const key = settingsForm.elements.key.value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The API key is missing or wrong. Enter it under Settings.");
  const body = await response.json().catch(() => null);
  if (body?.error?.code === "context_length_exceeded") {
    const { n_prompt_tokens: needed, n_ctx: context } = body.error;
    throw new Error(`This chat needs ${needed} tokens, and the context holds ${context}. Start a new chat.`);
  }
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.filter((event) => !event.startsWith(":")).map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function requestBody(messages) {
  const system = settingsForm.elements.system.value.trim();
  const body = { stream: true, messages: system ? [{ role: "system", content: system }, ...messages] : messages };
  body.model = byId("model").textContent;
  for (const field of byId("sampling").elements) {
    if (field.value !== "") body[field.name] = field.valueAsNumber;
  }
  return JSON.stringify(body);
}

// Follows the end of the conversation, unless the reader has scrolled away from it.
function keepingScroll(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function withCodeBlocks(text) {
  const parts = text.split(/^[ \t]*```[^`\n]*$/m).map((part) => part.replace(/^\n+|\n+$/g, ""));
  return parts.map((part, index) => (index % 2 ? element("pre", part) : part));
}

function describe(timings, finish) {
  const figures = [`${timings.predicted_n} tokens`];
  if (timings.predicted_per_second) figures.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`);
  figures.push(`${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`);
  if (finish === "length") figures.push("cut off at the token limit");
  return figures.join(" · ");
}

async function ask(content) {
  const turns = conversation;
  const question = { role: "user", content };
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  const bubble = Object.assign(element("article", content), { className: "user", ariaLabel: "You" });
  const view = byId("answer").content.firstElementChild.cloneNode(true);
  const [reasoning, text, figures] = [".reasoning", ".text", ".figures"].map((name) => view.querySelector(name));
  log.append(bubble, view);
  scroller.scrollTop = scroller.scrollHeight;
  showError("");
  const { signal } = (running = new AbortController());
  byId("send").textContent = "Stop";

  let summary = "Stopped";
  try {
    const body = requestBody([...turns, question]);
    for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      const { delta, finish_reason: finish } = chunk.choices[0];
      answer.content += delta.content ?? "";
      answer.reasoning_content += delta.reasoning_content ?? "";
      if (chunk.timings) summary = describe(chunk.timings, finish);
      keepingScroll(() => {
        reasoning.parentElement.hidden = !answer.reasoning_content;
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) text.append(delta.content);
      });
    }
  } catch (error) {
    if (!signal.aborted) showError(error.message);
  }

  running = null;
  byId("send").textContent = "Send";
  if (answer.content || answer.reasoning_content || summary !== "Stopped") {
    turns.push(question, answer);
    keepingScroll(() => {
      view.ariaBusy = "false";
      text.replaceChildren(...withCodeBlocks(answer.content));
      figures.textContent = summary;
    });
  } else if (turns === conversation) {
    // Nothing came of it, so the question goes back to be sent again.
    bubble.remove();
    view.remove();
    promptField.value = [content, promptField.value].filter(Boolean).join("\n");
  }
}

async function showModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    const { id } = data.find((model) => model.abilities.includes("chat")) ?? data[0];
    byId("model").textContent = id;
    document.title = `${id} · precast`;
    showError("");
  } catch (error) {
    showError(error.message);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = promptField.value;
  if (running) {
    running.abort();
  } else if (content.trim()) {
    promptField.value = "";
    ask(content);
  }
  promptField.focus();
});

promptField.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter stays a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !settings.open) running?.abort();
});

byId("new-chat").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  log.replaceChildren();
  showError("");
  promptField.focus();
});

byId("open-settings").addEventListener("click", () => settings.showModal());

settings.addEventListener("close", () => {
  withStorage((storage, name, field) => storage.setItem(name, field.value));
  showModel();
});

withStorage((storage, name, field) => (field.value = storage.getItem(name) ?? ""));
showModel();
