// Calls the server. Paths are relative, so the page works behind a proxy's prefix.

import { askForKey, isSendable, key } from "./key.js";

// It has the fields of the server's error, such as `code`, and a `status` unless no reply came.
export class ApiError extends Error {
  constructor(message, fields = {}) {
    super();
    Object.assign(this, fields, { message });
  }
}

export async function call(path, body, signal) {
  const sent = key;
  const headers = { "Content-Type": "application/json", ...(isSendable() && { Authorization: `Bearer ${key}` }) };
  const options = body && { method: "POST", body: JSON.stringify(body, wellFormed) };
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  const { ok, status } = response;
  if (ok) return response;
  if (status === 401 && sent !== key) return call(path, body, signal);
  if (status === 401) throw new ApiError(askForKey(), { status });
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(error?.message ?? `The server answered with status ${status}.`, { ...error, status });
}

export const callForJson = async (...request) => (await call(...request)).json();

// Half of a surrogate pair is not valid in the server's JSON.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection to the server was lost.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error);
      yield chunk;
    }
  }
}
