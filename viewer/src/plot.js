// Draws the timeline's bands, lines and marks.

import { color } from "./canvas.js";
import { size } from "./format.js";

export const LEFT = 60;
export const TOP = 26;
export const BOTTOM = 300;

/** From places on the axis and from bytes, to pixels. */
export class Frame {
  /**
   * `data` may still be of the range before a pan or zoom, and is then stretched.
   * @param {Columns} data
   * @param {[number, number]} range
   * @param {number} width
   */
  constructor(data, [from, to], width) {
    this.data = data;
    this.from = from;
    this.to = to;
    this.right = width;
  }

  /** @param {number} place */
  x(place) {
    return LEFT + ((place - this.from) / (this.to - this.from)) * (this.right - LEFT);
  }

  /** @param {number} x */
  place(x) {
    return this.from + ((x - LEFT) / (this.right - LEFT)) * (this.to - this.from);
  }

  /** @param {number} bytes */
  y(bytes) {
    return BOTTOM - (bytes / this.data.ceiling) * (BOTTOM - TOP);
  }

  /** @param {number} column */
  edge(column) {
    const { from, to, moments } = this.data;
    return this.x(from + ((to - from) * column) / moments.length);
  }

  /** @param {number} x */
  column(x) {
    const { from, to, moments } = this.data;
    return Math.floor(((this.place(x) - from) / (to - from)) * moments.length);
  }

  /**
   * The pixels of something, cut to the plot.
   * @param {{ from: number, to: number }} span
   */
  ends({ from, to }) {
    return [Math.max(this.x(from), LEFT), Math.min(this.x(to), this.right)];
  }
}

/**
 * @param {Frame} frame
 * @param {number[]} values
 */
function stairs(frame, values) {
  const path = new Path2D();
  path.moveTo(frame.edge(0), frame.y(values[0]));
  values.forEach((value, column) => {
    if (value === values[column + 1]) return;
    path.lineTo(frame.edge(column + 1), frame.y(value));
    path.lineTo(frame.edge(column + 1), frame.y(values[column + 1] ?? value));
  });
  return path;
}

/**
 * @param {import("./canvas.js").Pen} pen
 * @param {Frame} frame
 * @param {number[]} values
 * @param {string} name
 */
function area({ context }, frame, values, name) {
  const path = stairs(frame, values);
  path.lineTo(frame.edge(values.length), BOTTOM);
  path.lineTo(frame.edge(0), BOTTOM);
  context.fillStyle = color(name);
  context.fill(path);
}

/**
 * @param {import("./canvas.js").Pen} pen
 * @param {Frame} frame
 * @param {Outline} outline
 */
export function drawPlot(pen, frame, outline) {
  const [{ data }, { context }] = [frame, pen];
  for (const [bytes, label] of data.ticks)
    pen.text(label, LEFT - 8, frame.y(bytes), { align: "right" });
  context.save();
  context.rect(LEFT, 0, frame.right - LEFT, BOTTOM + 1);
  context.clip();
  if (outline.caches) area(pen, frame, data.reserved, "cache");
  for (const [bytes] of data.ticks)
    pen.box("dim", LEFT, Math.round(frame.y(bytes)), frame.right, 1, 0.16);
  // Each is filled down to the baseline, from the top one on, which leaves no seams.
  let tops = data.requested;
  for (let band = data.bands.length - 1; band >= 0; band--) {
    const own = data.bands[band];
    if (own.some(Boolean)) area(pen, frame, tops, data.legend[band].color);
    tops = tops.map((top, column) => top - own[column]);
  }
  if (outline.caches) {
    context.strokeStyle = color("dim");
    context.lineWidth = 1.25;
    context.stroke(stairs(frame, data.reserved));
  }
  if (outline.capacity_bytes && outline.capacity_bytes <= data.ceiling) {
    const y = Math.round(frame.y(outline.capacity_bytes));
    for (let x = LEFT; x < frame.right; x += 9) pen.box("bad", x, y, 5, 1);
    pen.text(`device ${size(outline.capacity_bytes)}`, LEFT + 4, y - 8, { ink: "bad" });
  }
  drawMarks(pen, frame);
  context.restore();
}

/**
 * @param {import("./canvas.js").Pen} pen
 * @param {Frame} frame
 */
function drawMarks(pen, frame) {
  for (const pause of frame.data.pauses) {
    const [left, right] = frame.ends(pause);
    pen.box("communication", left, 2, Math.max(right - left, 2), 8);
    if (right - left > 2) pen.box("communication", left, 10, right - left, BOTTOM - 10, 0.2);
  }
  let free = Infinity;
  for (const oom of frame.data.ooms.toReversed()) {
    const x = Math.min(frame.x(oom.from), frame.right - 2);
    pen.box("bad", x, 2, 2, BOTTOM - 2);
    if (x < free)
      pen.text("out of memory", x < 160 ? x + 8 : x - 6, 8, {
        align: x < 160 ? "left" : "right",
        ink: "bad",
      });
    if (x < free) free = x - 100;
  }
}
