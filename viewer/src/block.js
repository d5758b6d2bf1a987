// The card that describes the selected block.

import { follow } from "./api.js";
import { button, byId, make, refill, swatch } from "./dom.js";
import { counted, duration, grouped, place, size, words } from "./format.js";
import { stack } from "./stack.js";
import { change, view } from "./state.js";

const card = byId("block");

const load = follow("block", (block) => {
  card.hidden = !block || view.block === null;
  if (block) refill(card, ...describe(block));
});

/** @param {Scene} scene */
export function showBlock({ key }) {
  if (view.block !== null) load({ ...key, block: view.block });
  card.hidden = view.block === null || !card.hasChildNodes();
}

/** @param {Occasion} occasion */
function when({ moment, step, site, next_site }) {
  const where = site
    ? `at ${place(site)}`
    : next_site && `before the allocation at ${place(next_site)}`;
  const time = `event ${grouped(moment)}${step === null ? "" : `, in step ${grouped(step)}`}`;
  return button("more", () => change({ at: moment }), [where, time].filter(Boolean).join(", "));
}

/** @param {Block} block */
function lifetime({ allocated, freed }) {
  if (!allocated || !freed) return null;
  const micros = Number(freed.elapsed_us) - Number(allocated.elapsed_us);
  const events = counted(freed.moment - allocated.moment, "event");
  return freed.elapsed_us === null ? events : `${events}, ${duration(Math.max(micros, 0))}`;
}

/** @param {Block} block */
function describe(block) {
  const { bytes, kind, facts, allocated, freed } = block;
  /** @type {[string, import("./dom.js").Child][]} */
  const rows = [
    ["Size", `${grouped(bytes)} bytes`],
    ["Shape", facts.shape && `${facts.dtype} [${facts.shape.join(", ")}]`],
    ["Layer", facts.layer || facts.model],
    ["Backward pass of", facts.forward_site && place(facts.forward_site)],
    ["Allocated", allocated ? when(allocated) : "before the recording"],
    ["Freed", freed ? when(freed) : "not by the end of the recording"],
    ["Lifetime", lifetime(block)],
  ];
  const known = rows.filter(([, value]) => value);
  return [
    make(
      "div",
      "bar",
      make("h2", "", swatch(kind), `A block of ${size(bytes)}: ${words(kind)}`),
      make(
        "div",
        "choice",
        button("", () => change({ block: null }), "Close"),
      ),
    ),
    make("dl", "", ...known.flatMap(([name, it]) => [make("dt", "", name), make("dd", "", it)])),
    stack(block.stack, "block"),
  ];
}
