// Reads image files, and shows them.

import { byId, element } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
// In base64, this is the most that the server takes in one request.
const MOST_MIB = 36;

export const isInlineImage = (url) => typeof url === "string" && TYPES.some((type) => url.startsWith(`data:${type};base64,`));

export async function readImage(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, GIF or WebP image.`);
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`${file.name} is past the limit of ${MOST_MIB} MiB.`);
  try {
    const url = await new Promise((resolve, reject) => {
      Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror: reject }).readAsDataURL(file);
    });
    await new Promise((onload, onerror) => element("img", { onload, onerror, src: url }));
    return { name: file.name, url };
  } catch {
    throw new Error(`${file.name} cannot be read as an image.`);
  }
}

export function thumbnail({ name, url }) {
  const enlarge = () => {
    Object.assign(byId("viewer").firstElementChild, { src: url, alt: name });
    byId("viewer").showModal();
  };
  const picture = element("img", { src: url, alt: name });
  return element("button", { type: "button", className: "thumbnail", title: name, onclick: enlarge }, picture);
}

byId("viewer").addEventListener("click", () => byId("viewer").close());
