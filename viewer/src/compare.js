// Two runs or ranks side by side: their timelines on one scale, and the lines whose peaks differ.

import { follow } from "./api.js";
import { Pen } from "./canvas.js";
import { byId, fill, make, refill } from "./dom.js";
import { holderName, size } from "./format.js";
import { BOTTOM, drawPlot, Frame, LEFT } from "./plot.js";
import { change, view } from "./state.js";

const select = /** @type {HTMLSelectElement} */ (byId("other"));
const sides = [...byId("sides").children];

const load = follow("compare", (answer) => {
  answer.sides.forEach(({ headline, outline, window }, at) => {
    const [caption, canvas] = /** @type {[HTMLElement, HTMLCanvasElement]} */ ([
      ...sides[at].children,
    ]);
    fill(caption, headline);
    const frame = new Frame(window, [window.from, window.to], canvas.clientWidth);
    drawPlot(new Pen(canvas, BOTTOM + 8), frame, outline);
  });
  refill(byId("changes"), ...changes(answer.diff));
});

/**
 * `look` encodes the theme and the window's width, so that changing either redraws the pictures.
 * @param {Scene} scene
 * @param {string} look
 */
export function showComparison({ run, device }, look) {
  const own = run.devices.indexOf(device);
  // The same process's CPU is seldom worth comparing with its GPU.
  const others = run.devices.filter((it) => it.file !== device.file);
  byId("compare").hidden = others.length === 0;
  const isAlike = (/** @type {Device} */ it) =>
    it.device.split(":")[0] === device.device.split(":")[0];
  const usual = run.is_one_job || run.ranks !== 2 ? undefined : others.find(isAlike);
  const other =
    view.other === null ? usual : others.find((it) => it === run.devices[Number(view.other)]);
  const names = ["nothing", ...others.map((it) => it.name)];
  if (select.dataset.names !== String(names))
    fill(select, ...names.map((it) => make("option", "", it)));
  select.dataset.names = String(names);
  select.selectedIndex = other ? others.indexOf(other) + 1 : 0;
  select.onchange = () =>
    change({ other: run.devices.indexOf(others[select.selectedIndex - 1] ?? device) }, true);
  byId("sides").hidden = byId("changes").hidden = !other;
  if (!other) return;
  const [before, after] = [own, run.devices.indexOf(other)].sort((a, b) => a - b);
  const columns = Math.max(sides[0].clientWidth - LEFT, 1);
  load({ before, after, columns, look, version: run.version });
}

/** @param {number} bytes */
function signed(bytes) {
  return `${bytes < 0 ? "−" : "+"}${size(Math.abs(bytes))}`;
}

/** @param {Diff} diff */
function changes({ delta_bytes, changes, notes }) {
  const heading = ["Left", "Right", "Change", "Site", "Function"].map((it, at) =>
    make("th", at < 3 ? "number" : "", it),
  );
  const row = (/** @type {Change} */ it) =>
    make(
      "tr",
      "",
      ...[size(it.before_bytes), size(it.after_bytes), signed(it.delta_bytes)].map((text) =>
        make("td", "number", text),
      ),
      make("td", "code", holderName(it)),
      make("td", "code dim", it.site?.function),
    );
  const caption = `From the left to the right, the peak changes by ${signed(delta_bytes)}.`;
  return [
    make("p", "caption", [caption, ...notes].join(" ")),
    changes.length > 0 &&
      make(
        "table",
        "",
        make("thead", "", make("tr", "", ...heading)),
        make("tbody", "", ...changes.map(row)),
      ),
  ];
}
