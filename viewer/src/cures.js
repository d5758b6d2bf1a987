// The list of cures. They are worked out only while it is open, since each takes a replay.

import { follow } from "./api.js";
import { byId, fill, fold, make, refill, sentence } from "./dom.js";
import { size } from "./format.js";

const box = /** @type {HTMLDetailsElement} */ (byId("cures"));

const loadCures = follow("cures", ({ cures, plan, notes }) => {
  const row = (/** @type {Cure} */ it) => {
    const tag = make("span", "tag", it.kind, make("small", "", `saves ${size(it.saved_bytes)}`));
    return make("li", "finding advice", tag, sentence(it.message));
  };
  refill(
    byId("cure-list"),
    plan && make("p", "", plan.message),
    plan && make("ul", "findings plan", ...plan.cures.map(row)),
    cures.length === 0
      ? make("p", "", "No single cure saves more than 1%.")
      : fold("cures", !plan?.cures.length, ["Each cure by itself"], () => [
          make("ul", "findings single", ...cures.map(row)),
        ]),
    make("ul", "notes", ...notes.map((it) => make("li", "", sentence(it)))),
  );
});

let hasOpened = false;

/** @param {Scene} scene */
export function showCures({ key, device }) {
  box.hidden = false;
  const cause = (/** @type {[string, string]} */ [explanation, fix], /** @type {number} */ at) =>
    make(
      "li",
      "finding",
      make("span", "tag", at ? "also" : "cause"),
      sentence(`${explanation} ${fix}`),
    );
  fill(byId("causes"), ...device.causes.map(cause));
  fill(
    byId("cures-title"),
    device.failed ? "The cause, and what would lower the peak" : "What would lower the peak",
  );
  if (device.failed && !hasOpened) box.open = hasOpened = true;
  box.ontoggle = () => box.open && loadCures(key);
  if (box.open) loadCures(key);
}
