// The timeline: its contents, and panning and zooming.

import { follow } from "./api.js";
import { clamp, Pen } from "./canvas.js";
import { byId, choice, fill, hideTip, make, swatch, tip } from "./dom.js";
import { duration, grouped, place, size, words } from "./format.js";
import { BOTTOM, drawPlot, Frame, LEFT, TOP } from "./plot.js";
import { drawRulers, layOut } from "./rulers.js";
import { change, view } from "./state.js";

/** The narrowest range that can be shown, in events or microseconds. */
const CLOSEST = 8;
/** A click selects the highest column within this many columns, as a spike is hard to hit. */
const REACH = 3;

const canvas = /** @type {HTMLCanvasElement} */ (byId("timeline"));

/** @type {Scene} */
let scene;
/** @type {Frame | undefined} */
let frame;
/** @type {{ data: Columns, axis: unknown, stack: unknown } | undefined} */
let loaded;
/** @type {Moment | undefined} */
let moment;
/** @type {import("./rulers.js").Bar[]} */
let bars = [];
/** @type {{ start: number, now: number, pans: boolean, range: number[] } | undefined} */
let drag;

let stretching = 0;
let legendKey = "";

const load = follow("window", (data, { axis, stack }) => {
  loaded = { data, axis, stack };
  draw();
  Object.assign(canvas.dataset, { from: data.from, to: data.to, ceiling: data.ceiling });
});

function axis() {
  return scene.outline.duration_us ? view.axis : "events";
}

function extent() {
  return (axis() === "time" && scene.outline.duration_us) || scene.outline.moments;
}

/**
 * @param {number} from
 * @param {number} to
 * @returns {[number, number]}
 */
function fitted(from, to) {
  const length = Math.min(Math.max(to - from, CLOSEST), extent());
  const start = clamp((from + to - length) / 2, 0, extent() - length);
  return [start, start + length];
}

function range() {
  return fitted(view.from ?? 0, view.to ?? extent());
}

/**
 * Shows a range. The whole run is stored as a null range, so that it grows with a running job.
 * @param {number} start
 * @param {number} end
 */
function show(start, end, isJump = false) {
  const [from, to] = fitted(start, end).map((it) => Math.round(it * 100) / 100);
  change(to - from >= extent() ? { from: null, to: null } : { from, to }, isJump);
}

function selected() {
  return (axis() === "time" ? moment?.elapsed_us : moment && moment.moment + 0.5) ?? 0;
}

/** @param {number} factor */
function zoom(factor, about = selected()) {
  const [from, to] = range();
  const still = about >= from && about <= to ? about : (from + to) / 2;
  const scale = Math.max(factor, CLOSEST / (to - from));
  show(still - (still - from) * scale, still + (to - still) * scale);
}

/** @param {number} share */
function pan(share) {
  const [from, to] = range();
  show(from + (to - from) * share, to + (to - from) * share);
}

/** @param {Scene} next */
export function showTimeline(next) {
  scene = next;
  byId("history").hidden = false;
  choice(
    "stack",
    [
      ["kind", "By kind"],
      ["site", "By site"],
    ],
    view.stack,
    (stack) => change({ stack }),
  );
  const axes = [
    ["events", "Events"],
    ["time", "Time"],
  ].slice(0, scene.outline.duration_us ? 2 : 1);
  choice("axis", axes, axis(), switchAxis);
  const [from, to] = range();
  load({
    ...scene.key,
    axis: axis(),
    stack: view.stack,
    search: view.search,
    from,
    to,
    columns: Math.max(canvas.clientWidth - LEFT, 1),
  });
  // Wait briefly before stretching the old data, because the new data usually arrives first.
  if (!stretching) stretching = setTimeout(draw, drag ? 0 : 40);
}

/** @param {string} wanted */
function switchAxis(wanted) {
  if (wanted === axis()) return;
  const [from, to] = (view.from !== null && loaded?.data.on_other_axis) || [null, null];
  change({ axis: wanted, from, to });
}

/** @param {Moment} next */
export function markMoment(next) {
  moment = next;
  draw();
}

function draw() {
  clearTimeout(stretching);
  stretching = 0;
  if (loaded?.axis !== axis()) return;
  frame = new Frame(loaded.data, range(), canvas.clientWidth);
  const lanes = layOut(frame);
  const pen = new Pen(canvas, lanes.height);
  bars = lanes.bars;
  drawPlot(pen, frame, scene.outline);
  drawRulers(pen, frame, lanes);
  const x = Math.round(frame.x(selected()));
  if (moment && x >= LEFT && x <= frame.right) {
    // The cursor line is faint over the bands, so that it does not hide the spike that it marks.
    const [left, top] = [
      Math.min(x, frame.right) - 1,
      Math.max(frame.y(loaded.data.is_search ? moment.matched_bytes : moment.requested_bytes), TOP),
    ];
    pen.box("ink", left, TOP - 8, 1, top - TOP + 8);
    pen.box("ink", left, top, 1, BOTTOM - top, 0.25);
    pen.box("ink", left - 1, BOTTOM, 3, 4);
  }
  if (drag && !drag.pans)
    pen.box("ink", drag.start, TOP, drag.now - drag.start, BOTTOM - TOP, 0.18);
  showPeak(frame);
  showLegend(loaded.data, loaded.stack === "site" ? 1 : 0);
}

/** @param {Frame} frame */
function showPeak(frame) {
  const { moments, requested } = frame.data;
  const [label, peak] = [byId("peak"), scene.outline.peak];
  const column = (moments.indexOf(peak) + moments.lastIndexOf(peak)) / 2;
  const x = frame.edge(column + 0.5);
  label.hidden = frame.data.is_search || column < 0 || x < LEFT || x > frame.right;
  if (label.hidden) return;
  const bytes = requested[moments.indexOf(peak)];
  label.textContent = `peak ${size(bytes)}`;
  label.style.left = `${clamp(x, LEFT + label.offsetWidth / 2, frame.right - label.offsetWidth / 2)}px`;
  label.style.top = `${frame.y(bytes) - 4}px`;
}

/**
 * @param {Columns} data
 * @param {number} stacking
 */
function showLegend({ legend, bands, pauses, outside, is_search }, stacking) {
  const key = JSON.stringify([
    legend,
    bands.map((it) => it.some(Boolean)),
    pauses.length > 0,
    moment?.bands,
    moment?.reserved_bytes,
    moment?.matched_bytes,
    outside.length,
    scene.key,
  ]);
  if (key === legendKey) return;
  legendKey = key;
  /** @type {(color: string, label: string, bytes?: number) => HTMLElement} */
  const item = (color, label, bytes) =>
    make("li", "", swatch(color), label, bytes !== undefined && make("b", "", size(bytes)));
  const items = legend.map((band, at) => {
    const isShown = !band.unused || bands[at].some(Boolean);
    return (
      isShown &&
      Object.assign(
        item(
          band.color,
          band.label,
          is_search ? moment?.matched_bytes : moment?.bands[stacking][at],
        ),
        {
          title: band.detail ?? "",
        },
      )
    );
  });
  const { caches, kinds_inferred, steps_inferred } = scene.outline;
  const inferred = [kinds_inferred && stacking === 0 && "kinds", steps_inferred && "steps"].filter(
    Boolean,
  );
  const mark = item("communication", "GC pause");
  mark.querySelector("i")?.style.setProperty("width", "3px");
  fill(
    byId("legend"),
    ...items.reverse(),
    caches && !is_search && item("cache", "reserved", moment?.reserved_bytes),
    outside.length > 0 && item("wary", "with the memory outside the allocator"),
    is_search && make("li", "hint", "Only what the search selects is drawn, on its own scale."),
    pauses.length > 0 && mark,
    inferred.length > 0 && make("li", "hint", `The ${inferred.join(" and ")} are inferred.`),
  );
}

/**
 * @param {Frame} frame
 * @param {number} x
 */
function columnNear(frame, x) {
  const { requested, from, to } = frame.data;
  const own = clamp(frame.column(x), 0, requested.length - 1);
  const reach = to - from > requested.length ? REACH : 0;
  const near = Array.from({ length: 2 * reach + 1 }, (_, at) => own + at - reach);
  return near.reduce((best, it) => (requested[it] > requested[best] ? it : best), own);
}

/** @param {MouseEvent} event */
function barAt({ offsetX, offsetY }) {
  return bars.find(
    (it) => offsetX >= it.left && offsetX <= it.right && offsetY >= it.top && offsetY < it.top + 18,
  )?.it;
}

/**
 * @param {Frame} frame
 * @param {PointerEvent} event
 */
function describe(frame, event) {
  const [{ data }, block] = [frame, barAt(event)];
  if (block) {
    const site = block.site && [
      make("span", "code", `${place(block.site)} ${block.site.function ?? ""}`),
    ];
    return tip(
      event,
      [swatch(data.legend[block.band].color), words(block.kind), make("b", "", size(block.bytes))],
      site,
    );
  }
  if (event.offsetX < LEFT || event.offsetY > BOTTOM) return hideTip();
  const column = columnNear(frame, event.offsetX);
  const when = [
    data.step_numbers.length > 0 && `Step ${grouped(data.step_numbers[column])}`,
    data.elapsed_us.length > 0 && duration(data.elapsed_us[column]),
  ];
  const pause = data.pauses.find(
    (it) => event.offsetX > frame.x(it.from) - 4 && event.offsetX < frame.x(it.to) + 4,
  );
  const outside = data.outside[column] ?? null;
  const bands = data.legend.map((band, at) => {
    const bytes = data.bands[at][column];
    return bytes > 0 && [swatch(band.color), band.label, make("b", "", size(bytes))];
  });
  tip(
    event,
    [
      make("b", "", when.filter(Boolean).join(", ") || "Requested"),
      make("b", "", size(data.requested[column])),
    ],
    data.moments[column] === null && [
      "These events were dropped. This is the peak of their steps.",
    ],
    ...bands.reverse(),
    scene.outline.caches &&
      !data.is_search && [swatch("cache"), "reserved", make("b", "", size(data.reserved[column]))],
    outside !== null && [swatch("wary"), "outside the allocator", make("b", "", size(outside))],
    pause ? [swatch("communication"), "GC pause", make("b", "", duration(pause.value))] : null,
  );
}

canvas.onpointerdown = (event) => {
  if (event.button > 1) return;
  canvas.setPointerCapture(event.pointerId);
  drag = {
    start: event.offsetX,
    now: event.offsetX,
    pans: event.shiftKey || event.button === 1,
    range: range(),
  };
  hideTip();
};
canvas.onpointermove = (event) => {
  if (!frame) return;
  if (!drag) return describe(frame, event);
  drag.now = clamp(event.offsetX, LEFT, frame.right);
  const shift = frame.place(drag.start) - frame.place(event.offsetX);
  if (drag.pans) show(drag.range[0] + shift, drag.range[1] + shift);
  else draw();
};
canvas.onpointerup = (event) => {
  if (!drag || !frame) return;
  const [{ start, now, pans }, own] = [drag, frame];
  drag = undefined;
  if (pans) return;
  if (Math.abs(now - start) > 4)
    return show(own.place(Math.min(start, now)), own.place(Math.max(start, now)), true);
  const oom = own.data.ooms.find((it) => Math.abs(own.x(it.from) - now) < 5 && event.offsetY < TOP);
  change({
    block: barAt(event)?.id ?? view.block,
    at: barAt(event)?.moment ?? oom?.value ?? own.data.moments[columnNear(own, now)] ?? view.at,
  });
};
canvas.onpointercancel = () => {
  drag = undefined;
};
canvas.onpointerleave = hideTip;
canvas.ondblclick = () => show(0, extent(), true);
canvas.onwheel = (event) => {
  const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
  // Handle the wheel only in these cases, so that the page can still be scrolled past the timeline.
  if (
    !frame ||
    !(isSideways || event.ctrlKey || event.metaKey || document.activeElement === canvas)
  )
    return;
  const unit = event.deltaMode ? 30 : 1;
  if (isSideways) pan((event.deltaX * unit) / frame.right);
  else zoom(2 ** clamp((event.deltaY * unit) / 200, -1, 1), frame.place(event.offsetX));
  event.preventDefault();
  hideTip();
};

/**
 * Moves the selected moment to the next event or, when zoomed out, by a few columns.
 * @param {1 | -1} way
 */
function step(way) {
  if (!frame || !moment) return;
  const [now, kept] = [view.at ?? moment.moment, frame.data.moments.filter((it) => it !== null)];
  const ahead = way > 0 ? kept.filter((it) => it > now) : kept.filter((it) => it < now).reverse();
  const isClose = new Set(kept).size < kept.length / 2;
  const at = ahead[isClose ? 0 : Math.min(REACH, ahead.length - 1)];
  if (at === undefined) pan(way / 4);
  change({ at: at ?? clamp(now + way, 0, scene.outline.moments - 1) });
}

function goToPeak() {
  const isInView = frame?.data.moments.includes(scene.outline.peak);
  change({ at: scene.outline.peak, ...(isInView ? {} : { from: null, to: null }) });
}

byId("peak").onclick = goToPeak;
byId("zoom-in").onclick = () => zoom(1 / 3);
byId("zoom-out").onclick = () => zoom(3);
byId("whole").onclick = () => show(0, extent(), true);

addEventListener("keydown", (event) => {
  const isTyping =
    event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
  if (
    !frame ||
    isTyping ||
    event.defaultPrevented ||
    event.ctrlKey ||
    event.metaKey ||
    event.altKey
  )
    return;
  const act = {
    ArrowLeft: () => (event.shiftKey ? pan(-1 / 5) : step(-1)),
    ArrowRight: () => (event.shiftKey ? pan(1 / 5) : step(1)),
    "+": () => zoom(1 / 2),
    "=": () => zoom(1 / 2),
    "-": () => zoom(2),
    0: () => show(0, extent(), true),
    p: goToPeak,
    P: goToPeak,
    "/": () => byId("search").focus(),
  }[event.key];
  if (act) event.preventDefault();
  act?.();
});
