// Shows a stack with the user's frames first, and the source lines around its site.

import { fold, make } from "./dom.js";
import { counted } from "./format.js";

/** @param {Site} site */
function frame(site) {
  const file = site.file.replace(/^.*[\\/](site|dist)-packages[\\/]/, "");
  const where = make("span", "", site.line ? `${file}:${site.line}` : file);
  where.title = site.file;
  return make("li", "code", make("span", "", site.function), where);
}

/**
 * @param {Stack} stack
 * @param {string} key tells this stack from the others on the page
 */
export function stack({ own, library, native, source }, key) {
  const line = (/** @type {[number, string]} */ [number, text]) =>
    make("div", number === own[0]?.line ? "own" : "", make("i", "", String(number)), text);
  const folded = (/** @type {Site[]} */ frames, /** @type {string} */ noun) =>
    frames.length > 0 &&
    fold(`${key} ${noun}`, false, [counted(frames.length, noun)], () => [
      make("ol", "", ...frames.map(frame)),
    ]);
  return make(
    "div",
    "stack",
    make("ol", "own", ...own.map(frame)),
    source.length > 0 && make("pre", "source", ...source.map(line)),
    folded(library, "library frame"),
    folded(native, "C++ frame"),
    own.length + library.length + native.length === 0 && "No stack was recorded.",
  );
}
