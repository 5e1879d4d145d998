// Gets answers from the server into a chat.

import { call, callForJson, chunksOf } from "./api.js";
import { newMessage } from "./chats.js";
import { number } from "./dom.js";
import { chosenModel, refreshModelsSoon } from "./models.js";
import { sampling, setting } from "./settings.js";

const SAVE_MS = 500;
const LEFT = Symbol("The user has left the page.");

// All that an answer depends on, beside the messages before it. The page draws the seed, so that it knows it.
export function newRecipe({ newSeed = false } = {}) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const fields = newSeed ? { ...sampling(), seed } : { seed, ...sampling() };
  return { model: chosenModel()?.id, system: setting("system").trim(), sampling: fields };
}

// Adds an answer after the message `parent`, and saves `records` along with it. Returns it, and any error.
export async function answer(chat, parent, recipe, { repeats, records = [] } = {}) {
  const fields = { role: "assistant", parent, content: "", reasoning: "", status: "unfinished" };
  let message = newMessage({ ...fields, recipe, repeats });
  const controller = new AbortController();
  const run = { key: message.key, stop: () => controller.abort(), progress: null };
  chat.advance(message.key, ...records, message);
  chat.setRun(run);
  refreshModelsSoon();

  let saved = message;
  const save = () => saved !== message && chat.save((saved = message));
  const timer = setInterval(save, SAVE_MS);
  // A page that is kept for the Back button would keep its request open too.
  const leave = () => {
    save();
    controller.abort(LEFT);
  };
  addEventListener("beforeunload", save);
  addEventListener("pagehide", leave);
  const body = requestBody(chat.branchTo(parent), recipe);
  let error = null;
  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", body, controller.signal))) {
      const { delta, finish_reason: finish } = chunk.choices[0];
      run.progress = chunk.prompt_progress ?? run.progress;
      const content = message.content + (delta.content ?? "");
      const reasoning = message.reasoning + (delta.reasoning_content ?? "");
      chat.hold([(message = { ...message, content, reasoning, finish, timings: chunk.timings })]);
    }
    message = { ...message, status: "done" };
  } catch (thrown) {
    if (!controller.signal.aborted) error = await explained(thrown, body);
    if (error) message = { ...message, status: "failed", error: error.message };
    else if (controller.signal.reason !== LEFT) message = { ...message, status: "stopped" };
  }
  clearInterval(timer);
  removeEventListener("beforeunload", save);
  removeEventListener("pagehide", leave);
  save();
  chat.setRun(null);
  refreshModelsSoon();
  return { message, error };
}

function requestBody(branch, { model, system, sampling }) {
  const said = branch.filter(({ role, content, reasoning }) => role === "user" || content || reasoning);
  const messages = said.map(({ role, content, reasoning, images }) => {
    if (!images?.length) return { role, content, reasoning_content: reasoning };
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
  });
  if (system) messages.unshift({ role: "system", content: system });
  return { ...sampling, model, messages, stream: true, return_progress: true };
}

// Says what is too long, since a new chat helps only if the last message would fit in one.
async function explained(error, { model, messages }) {
  if (error.status === 413) error.message = `This message is too long, with the chat before it. ${error.message}`;
  if (error.code !== "context_length_exceeded") return error;
  const { n_prompt_tokens: needed, n_ctx: context } = error;
  const alone = messages.filter(({ role }, at) => role === "system" || at === messages.length - 1);
  let own = needed;
  if (alone.length < messages.length) {
    own = (await callForJson("tokenize", { model, messages: alone }).catch(() => null))?.count ?? needed;
  }
  const sizes = (tokens) => `${number(tokens)} tokens, and the model's context holds ${number(context)}.`;
  const counting = alone.length > 1 ? "with the system prompt it has" : "it has";
  error.fitsNewChat = own < context;
  error.message = error.fitsNewChat
    ? `This chat is too long: it has ${sizes(needed)}`
    : `This message is too long: ${counting} ${sizes(own)} Shorten it.`;
  return error;
}
