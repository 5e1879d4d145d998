// What is said beneath an answer: what it waits for, how it ended, and how fast it came.

import { counted, number } from "./dom.js";
import { cardOf } from "./models.js";

// Returns a line for an answer that has no text yet, and how far along it is, if that is known.
export function waitingFor({ recipe }, progress) {
  if (!progress) return { text: cardOf(recipe.model)?.state === "loading" ? `Loading ${recipe.model}…` : "" };
  const { total, cache, processed, time_ms: elapsed } = progress;
  const seconds = Math.round(((total - processed) * elapsed) / (processed - cache) / 1000);
  const left = seconds > 90 ? `${Math.round(seconds / 60)} min` : `${seconds} s`;
  const estimate = elapsed > 1000 && seconds > 1 && Number.isFinite(seconds) ? ` · about ${left} left` : "";
  return { text: `Reading ${number(processed)} of ${number(total)} tokens${estimate}`, fraction: processed / total };
}

export function figuresOf(message, versions) {
  const { recipe, timings, status, finish } = message;
  if (!recipe) return "Edited";
  const figures = [];
  if (status === "stopped") figures.push("Stopped");
  if (status === "unfinished") figures.push("Unfinished: its tab was closed, or is still writing");
  if (finish === "length") figures.push("Cut off at the token limit");
  figures.push(comparison(message, versions));
  if (timings) figures.push(counted(timings.predicted_n, "token"));
  if (timings?.predicted_per_second) figures.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`);
  if (timings) figures.push(`${number(timings.cache_n)} of ${counted(timings.cache_n + timings.prompt_n, "prompt token")} cached`);
  return [...figures, recipe.model].filter(Boolean).join(" · ");
}

function comparison(message, versions) {
  const at = versions.findIndex(({ key }) => key === message.repeats);
  if (at < 0 || message.status !== "done") return "";
  const [original, repeat] = [versions[at], message].map(({ reasoning, content }) => (content ? `${reasoning}\0${content}` : reasoning));
  if (original === repeat) return `Identical to version ${at + 1}`;
  if (versions[at].status !== "done" && repeat.startsWith(original)) return `Carries on version ${at + 1}`;
  return `Differs from version ${at + 1}: the model, its defaults or its template's date has changed`;
}
