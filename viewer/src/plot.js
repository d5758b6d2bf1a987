// Draws the timeline's stacked bands and lines, and its markers for GC pauses and failures.

import { color } from "./canvas.js";
import { size } from "./format.js";

export const LEFT = 60;
export const TOP = 26;
export const BOTTOM = 300;

/** Converts positions on the horizontal axis, and byte counts, to pixels. */
export class Frame {
  /**
   * `data` may still cover the range from before a pan or zoom. It is then stretched to fit.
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
   * Returns the left and right pixel positions of a span, clipped to the plot.
   * @param {{ from: number, to: number }} span
   */
  ends({ from, to }) {
    return [Math.max(this.x(from), LEFT), Math.min(this.x(to), this.right)];
  }
}

/** @type {{ data: Columns, look: string, image: OffscreenCanvas } | undefined} */
let painted;

/**
 * Paints the columns into an image, each one pixel wide. Filling such jagged shapes as canvas paths
 * would take ten times as long.
 * @param {Columns} data
 * @param {boolean} caches
 */
function paint(data, caches) {
  const look = `${color("cache")} ${devicePixelRatio}`;
  if (painted?.data === data && painted.look === look) return painted.image;
  const [width, height] = [data.moments.length, Math.round((BOTTOM - TOP) * devicePixelRatio)];
  const pixels = new Uint32Array(width * height);
  const row = (/** @type {number} */ bytes) =>
    Math.max(height - Math.round((bytes / data.ceiling) * height), 0);
  /** @type {(column: number, top: number, bottom: number, value: number) => void} */
  const run = (column, top, bottom, value) => {
    for (let y = top; y < bottom; y++) pixels[y * width + column] = value;
  };
  const [cache, line, ...bands] = [
    pixel("cache", 190),
    pixel("dim"),
    ...data.legend.map((it) => pixel(it.color)),
  ];
  for (let column = 0; column < width; column++) {
    if (caches) {
      // Paint reserved memory before the bands. Its line rises exactly at spikes, and would hide
      // them.
      const [own, before] = [
        row(data.reserved[column]),
        row(data.reserved[Math.max(column - 1, 0)]),
      ];
      run(column, own, row(data.requested[column]), cache);
      run(
        column,
        Math.max(Math.min(own, before) - Math.ceil(devicePixelRatio), 0),
        Math.max(own, before),
        line,
      );
    }
    let sum = 0;
    for (let band = 0; band < bands.length; band++) {
      run(column, row(sum + data.bands[band][column]), row(sum), bands[band]);
      sum += data.bands[band][column];
    }
  }
  painted = { data, look, image: new OffscreenCanvas(width, height) };
  painted.image
    .getContext("2d", { willReadFrequently: true })
    ?.putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
  return painted.image;
}

/** @param {string} name */
function pixel(name, opacity = 255) {
  const [red, green, blue] = color(name).match(/\d+/g)?.map(Number) ?? [];
  return new Uint32Array(Uint8Array.of(red, green, blue, opacity).buffer)[0];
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
  for (const [bytes] of data.ticks)
    pen.box("dim", LEFT, Math.round(frame.y(bytes)), frame.right, 1, 0.2);
  context.imageSmoothingEnabled = false;
  const [left, right] = [frame.edge(0), frame.edge(data.moments.length)];
  context.drawImage(
    paint(data, outline.caches && !data.is_search),
    left,
    TOP,
    right - left,
    BOTTOM - TOP,
  );
  drawOutside(pen, frame);
  if (!data.is_search && outline.capacity_bytes && outline.capacity_bytes <= data.ceiling) {
    const y = Math.round(frame.y(outline.capacity_bytes));
    for (let x = LEFT; x < frame.right; x += 9) pen.box("bad", x, y, 5, 1);
    pen.text(`device ${size(outline.capacity_bytes)}`, LEFT + 4, y - 8, { ink: "bad" });
  }
  drawMarks(pen, frame);
  context.restore();
}

/**
 * Draws all that is in use on the device, as a line above the reserved memory.
 * @param {import("./canvas.js").Pen} pen
 * @param {Frame} frame
 */
function drawOutside(pen, frame) {
  const { outside, reserved, jumps } = frame.data;
  const top = (/** @type {number} */ column) => frame.y(reserved[column] + Number(outside[column]));
  const line = new Path2D();
  outside.forEach((bytes, column) => {
    if (bytes !== null) line.lineTo(frame.edge(column), top(column));
  });
  Object.assign(pen.context, { strokeStyle: color("wary"), lineWidth: 1.5 });
  pen.context.stroke(line);
  for (const jump of jumps) {
    const x = Math.max(frame.x(jump.from), LEFT);
    const column = Math.min(Math.max(frame.column(x) + 1, 0), outside.length - 1);
    const isLeft = x > frame.right - 130;
    const align = isLeft ? "right" : "left";
    pen.text(`+${size(jump.value)} outside`, x + (isLeft ? -4 : 4), top(column) - 8, {
      ink: "wary",
      align,
    });
  }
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
