// Builds elements. Text from a model or a user only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

// Makes an element's children match JsonML nodes. What is the same stays, and with it a selection or a click under way.
export function patch(parent, nodes) {
  let present = parent.firstChild;
  for (const node of nodes) {
    const isText = typeof node === "string";
    if (isText ? present?.nodeType !== Node.TEXT_NODE : present?.localName !== node[0]) {
      const made = isText ? new Text() : document.createElement(node[0]);
      present ? present.replaceWith(made) : parent.append(made);
      present = made;
    }
    isText ? patchText(present, node) : patchElement(present, node);
    present = present.nextSibling;
  }
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function patchText(target, text) {
  if (!text.startsWith(target.data)) target.data = text;
  else if (text.length > target.length) target.appendData(text.slice(target.length));
}

function patchElement(target, node) {
  if (target.source === node) return;
  const [, attributes, ...children] = node;
  for (const name in target.source?.[1]) if (!(name in attributes)) target.removeAttribute(name);
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, value);
  target.source = node;
  patch(target, children);
}

// Returns a function that calls `draw` before the next frame, once however often it is asked.
export function onNextFrame(draw) {
  let pending = 0;
  return () => {
    pending ||= requestAnimationFrame(() => {
      pending = 0;
      draw();
    });
  };
}

// A phone's keyboard has no Shift+Enter, so there Enter stays a new line.
export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export function submitOnEnter(field, submit) {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that only by the code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229 || !hasKeyboard()) return;
    event.preventDefault();
    submit();
  });
}

// For browsers with no `field-sizing`.
export function fitToText(field) {
  if (CSS.supports("field-sizing", "content")) return;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + 2}px`;
}
