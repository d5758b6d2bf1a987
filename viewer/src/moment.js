// The card that describes the selected moment, and its tabs.

import { follow } from "./api.js";
import { byId, choice, fill, make } from "./dom.js";
import { flame } from "./flame.js";
import { duration, grouped, size } from "./format.js";
import { layers } from "./layers.js";
import { segments } from "./segments.js";
import { change, view } from "./state.js";
import { table } from "./table.js";
import { markMoment } from "./timeline.js";

const TABS = [
  ["table", "Allocations"],
  ["flame", "Flame graph"],
  ["layers", "Layers"],
  ["segments", "Segments"],
];

const search = /** @type {HTMLInputElement} */ (byId("search"));
search.oninput = () => change({ search: search.value });

/** @type {Scene} */
let scene;

/** @type {Record<string, HTMLElement>} */
const panels = Object.fromEntries(TABS.map(([name]) => [name, make("div")]));

const loadMoment = follow("moment", (moment, query) => {
  showTitle(moment);
  markMoment(moment);
  return table(panels.table, moment, query);
});
const loadFlame = follow("flame", (answer) => flame(panels.flame, answer));
const loadLayers = follow("layers", (answer) => layers(panels.layers, answer));
const loadSegments = follow("segments", (answer) => segments(panels.segments, answer));

/**
 * `look` encodes the theme and the window's width, so that changing either redraws the segments.
 * @param {Scene} next
 * @param {string} look
 */
export function showMoment(next, look) {
  scene = next;
  const { outline, device, key } = scene;
  const tabs = TABS.filter(
    ([it]) => (it !== "segments" || outline.caches) && (it !== "layers" || outline.has_layers),
  );
  const tab = tabs.some(([it]) => it === view.tab) ? view.tab : "table";
  byId("moment").hidden = false;
  choice("tab", tabs, tab, (tab) => change({ tab }));
  if (!panels[tab].isConnected) fill(byId("panel"), panels[tab]);
  if (search.value !== view.search) search.value = view.search;
  search.hidden = tab === "segments";

  const at = view.at ?? (device.failed ? outline.oom : null) ?? outline.peak;
  loadMoment({ ...key, at, search: view.search });
  if (tab === "flame")
    loadFlame({ ...key, at, search: view.search, frames: view.frames === "all", call: view.call });
  if (tab === "layers") loadLayers({ ...key, at, search: view.search });
  if (tab === "segments") loadSegments({ ...key, at, look });
}

/** @param {Moment} it */
function showTitle({ moment, step, phase, elapsed_us, event, requested_bytes }) {
  const { peak, oom } = scene.outline;
  const name =
    moment === oom ? "the failure" : moment === peak ? "the peak" : `event ${grouped(moment)}`;
  // As in the headline, a failure is in its unfinished step, unless it is in a loop of inference.
  const isInStep = step?.[1] || (moment === oom && phase !== "inference");
  const details = [
    step && (isInStep ? `step ${grouped(step[0])}` : `after step ${grouped(step[0] - 1)}`),
    phase,
    elapsed_us !== null && duration(elapsed_us),
    event,
  ];
  fill(
    byId("moment-title"),
    `${size(requested_bytes)} live at ${name}`,
    make("small", "", details.filter(Boolean).join(" · ")),
  );
}
