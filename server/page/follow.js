// Keeps the end of the chat in sight, until the reader scrolls up. A change of size never counts as that.

import { byId } from "./dom.js";

const scroller = byId("scroller");
const jump = byId("jump");
let following = true;
let top = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function follow() {
  following = true;
  settle();
}

export function stay() {
  following = false;
}

function settle() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
  top = scroller.scrollTop;
  jump.hidden = following || distanceToEnd() < 80;
}

function noteScroll() {
  const moved = scroller.scrollTop - top;
  if (distanceToEnd() < (moved > 0 ? 40 : 2)) following = true;
  else if (moved < 0) following = false;
  top = scroller.scrollTop;
  jump.hidden = following || distanceToEnd() < 80;
}

scroller.addEventListener("scroll", noteScroll);
// What is unfolded grows downwards from its heading, which must not be pushed out of sight.
scroller.addEventListener("click", ({ target }) => target.closest("summary") && !target.closest("[aria-busy=true]") && stay());
jump.addEventListener("click", follow);

const observer = new ResizeObserver(settle);
observer.observe(scroller);
observer.observe(byId("log"));
