// The list of cures. They are worked out only while it is open, since each takes a replay.

import { follow } from "./api.js";
import { byId, fill, make, sentence } from "./dom.js";
import { size } from "./format.js";

const box = /** @type {HTMLDetailsElement} */ (byId("cures"));

const loadCures = follow("cures", ({ cures, plan, notes }) => {
  const row = (/** @type {Cure} */ it) => {
    const tag = make("span", "tag", it.kind, make("small", "", `saves ${size(it.saved_bytes)}`));
    return make("li", "finding advice", tag, sentence(it.message));
  };
  const title = cures.length ? "Each cure by itself:" : "No single cure saves more than 1%.";
  fill(
    byId("cure-list"),
    plan && make("p", "", plan.message),
    plan && make("ul", "findings plan", ...plan.cures.map(row)),
    make("p", "", title),
    make("ul", "findings single", ...cures.map(row)),
    make("ul", "notes", ...notes.map((it) => make("li", "", sentence(it)))),
  );
});

/** @param {Scene} scene */
export function showCures({ key }) {
  box.hidden = false;
  box.ontoggle = () => box.open && loadCures(key);
  if (box.open) loadCures(key);
}
