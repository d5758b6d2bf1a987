// The table of live memory by source line. A row expands to show its full stacks.

import { ask } from "./api.js";
import { button, fold, make, refill, swatch } from "./dom.js";
import { counted, grouped, holderName, place, size, words } from "./format.js";
import { stack } from "./stack.js";

/** @typedef {import("./api.js").Query} Query */

const FIRST_ROWS = 14;

/** The names of the expanded rows. They stay expanded when another moment is selected. */
const opened = new Set();
let showsAll = false;

/**
 * @param {HTMLElement} panel
 * @param {Moment} moment
 * @param {Query} query
 */
export async function table(panel, moment, query) {
  const { holders, requested_bytes, matched_bytes, more } = moment;
  const isShown = (/** @type {Holder} */ it, /** @type {number} */ row) =>
    showsAll || row < FIRST_ROWS || opened.has(holderName(it));
  const shown = holders.slice(0, holders.findLastIndex(isShown) + 1);
  // The stacks are fetched first, so that the table never gets shorter while it waits for them.
  const stacks = await Promise.all(
    shown.map((it, row) =>
      opened.has(holderName(it)) ? ask("stacks", { ...query, row }) : undefined,
    ),
  );
  const redraw = () => table(panel, moment, query);
  const heading = ["Size", "Share", "Blocks", "Kind", "Site", "Function", "Mostly in"].map(
    (it, at) => make("th", at % 2 || at > 3 ? "" : "number", it),
  );
  const showAll = async () => {
    showsAll = true;
    await redraw();
    panel.querySelectorAll(".row")[FIRST_ROWS]?.querySelector("button")?.focus();
  };
  const rows = shown.flatMap((it, row) => rowsOf(it, requested_bytes, stacks[row], redraw));
  refill(
    panel,
    query.search !== "" &&
      make("p", "caption", `${size(matched_bytes)} of ${size(requested_bytes)} matches.`),
    holders.length > 0 &&
      make("table", "", make("thead", "", make("tr", "", ...heading)), make("tbody", "", ...rows)),
    holders.length === 0 &&
      query.search === "" &&
      make("p", "caption", "No memory is live at this moment."),
    shown.length < holders.length &&
      button("more", showAll, `Show ${counted(holders.length - shown.length, "more site")}`),
    showsAll &&
      more > 0 &&
      make("p", "notes", `Search to find the ${counted(more, "smaller site")}.`),
  );
}

/**
 * @param {Holder} holder
 * @param {number} whole
 * @param {StackShare[] | undefined} stacks those of an expanded row
 * @param {() => void} redraw
 */
function rowsOf(holder, whole, stacks, redraw) {
  const name = holderName(holder);
  const inner = holder.inside.find((it) => it.bytes * 3 > holder.bytes)?.site;
  const toggle = Object.assign(make("button", "", name), {
    type: "button",
    title: holder.site?.file ?? "",
  });
  const row = make(
    "tr",
    "row",
    ...figures(holder, whole),
    make("td", "", toggle),
    make("td", "code dim", holder.site?.function),
    make(
      "td",
      "code dim",
      inner && [inner.function, inner.line && place(inner)].filter(Boolean).join("  "),
    ),
  );
  toggle.dataset.key = name;
  toggle.setAttribute("aria-expanded", String(Boolean(stacks)));
  row.onclick = () => {
    if (!opened.delete(name)) opened.add(name);
    redraw();
  };
  const folds = (stacks ?? []).map((it, at, all) => share(it, label(it, all), at === 0));
  const cell = make("td", "", ...folds, folds.length === 0 && "No stack was recorded.");
  const details = stacks && make("tr", "stacks", Object.assign(cell, { colSpan: 7 }));
  // A line that holds most of the memory, like `trainer.train()`, says little, so list its parts.
  const shares = holder.bytes * 2 > whole && holder.inside.length > 1 ? holder.inside : [];
  const innerRow = (/** @type {Holder} */ it) =>
    make(
      "tr",
      "inner",
      ...figures(it, whole),
      make("td", "code dim", `└ ${holderName(it)}`),
      make("td", "code dim", it.site?.function),
      make("td"),
    );
  return [row, details, ...shares.map(innerRow)];
}

/**
 * Returns the cells to the left of the site: size, share, blocks and kind.
 * @param {Holder} holder
 * @param {number} whole
 */
function figures(holder, whole) {
  const [share, bar] = [(holder.bytes / Math.max(whole, 1)) * 100, make("i")];
  Object.assign(bar.style, { width: `${share}%`, background: `var(--${holder.kind ?? "rest"})` });
  const percent = make("span", "dim", share < 0.5 ? "<1%" : `${share.toFixed(0)}%`);
  return [
    Object.assign(make("td", "number", size(holder.bytes)), {
      title: `${grouped(holder.bytes)} bytes`,
    }),
    make("td", "", make("div", "share", percent, make("span", "", bar))),
    make("td", "number dim", grouped(holder.blocks)),
    make("td", "", holder.kind && swatch(holder.kind), words(holder.kind)),
  ];
}

/**
 * Names a stack by as many of its frames as it takes to tell it from the others of its row.
 * @param {StackShare} share
 * @param {StackShare[]} all
 */
function label(share, all) {
  const places = (/** @type {StackShare} */ { frames }) => [
    ...frames.own.map(place),
    ...frames.library.map(place),
    ...frames.native.map((it) => it.function ?? ""),
  ];
  const [own, others] = [places(share), all.filter((it) => it !== share).map(places)];
  const differing = new Set(others.map((other) => own.findIndex((it, at) => it !== other[at])));
  return own.filter((_, at) => at === 0 || differing.has(at)).join(" ← ");
}

/**
 * @param {StackShare} it
 * @param {string} name
 * @param {boolean} isOpen
 */
function share({ bytes, blocks, kind, frames }, name, isOpen) {
  const key = [...frames.own, ...frames.library].map(place).join(" ") + frames.native.length;
  const summary = [
    swatch(kind),
    `${size(bytes)} in ${counted(blocks, "block")} `,
    make("span", "code dim", name),
  ];
  return fold(key, isOpen, summary, () => [stack(frames, key)]);
}
