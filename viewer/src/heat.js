// The heat map, with one row per rank and one column per step or group of steps.

import { ask, follow } from "./api.js";
import { clamp, color, Pen } from "./canvas.js";
import { byId, choice, fill, hideTip, make, swatch, tip } from "./dom.js";
import { duration, grouped, size } from "./format.js";
import { change, NOWHERE, view } from "./state.js";

/** The width of a character in a name. */
const CHARACTER = 6.5;
const RIGHT = 130;
const HEIGHT = 256;
const SHADES = 9;

/** @type {Record<string, string>} */
const LABELS = {
  requested: "Peak",
  reserved: "Reserved",
  host: "Host",
  pause: "GC pause",
  duration: "Step time",
};

const canvas = /** @type {HTMLCanvasElement} */ (byId("heat"));

/** @type {Heat | undefined} */
let heat;
let metric = "";
let openFile = 0;
/** @type {{ row: number, column: number } | undefined} */
let cursor;

const load = follow("heat", (answer, query) => {
  heat = answer;
  metric = String(query.metric);
  draw();
});

/** @param {Scene} scene */
export function showHeat({ run, device }) {
  openFile = device.file;
  byId("ranks-title").textContent = run.is_one_job ? "Ranks" : "Files";
  if (run.ranks > 1) load({ metric: view.metric, version: run.version });
  draw();
}

/** @param {number} value */
function format(value) {
  return ["pause", "duration"].includes(metric) ? duration(value) : size(value);
}

/** @param {Heat} heat */
function layout({ rows, steps, width }) {
  const columns = Math.ceil(steps / width);
  const longest = Math.max(...rows.map((it) => it.name.length));
  const left = clamp(longest * CHARACTER + 8, 60, canvas.clientWidth / 3);
  const tall =
    rows.length > HEIGHT ? HEIGHT / rows.length : clamp(Math.floor(HEIGHT / rows.length), 1, 20);
  return {
    columns,
    left,
    tall,
    wide: (canvas.clientWidth - left - RIGHT) / columns,
    bottom: tall * rows.length,
  };
}

function draw() {
  byId("ranks").hidden = !heat?.steps;
  if (!heat?.steps) return;
  const { rows, scale, width, steps } = heat;
  choice(
    "metric",
    heat.metrics.map((it) => [it, LABELS[it]]),
    view.metric,
    (it) => change({ metric: it }),
  );
  const shades = Array.from({ length: SHADES }, (_, at) => `heat-${at}`);
  fill(
    byId("heat-scale"),
    make("span", "", `≤ ${format(scale[0])}`),
    ...shades.map(swatch),
    make("span", "", format(scale[1])),
  );

  const { columns, left, tall, wide, bottom } = layout(heat);
  const pen = new Pen(canvas, bottom + 20);
  const share = (/** @type {number} */ value) =>
    clamp((value - scale[0]) / Math.max(scale[1] - scale[0], 1), 0, 1);
  const x = (/** @type {number} */ column) => Math.round(left + column * wide);
  const [gapX, gapY] = [Number(wide > 7), Number(tall > 7)];
  // Draw the highest values last, so that they stay visible when rows are thinner than a pixel.
  const paths = shades.map(() => new Path2D());
  rows.forEach(({ values }, row) => {
    values.forEach((value, column) => {
      const path = value === null ? null : paths[Math.floor(share(value) * (SHADES - 1))];
      path?.rect(
        x(column),
        Math.floor(row * tall),
        x(column + 1) - x(column) - gapX,
        Math.ceil(tall) - gapY,
      );
    });
  });
  paths.forEach((path, at) => {
    pen.context.fillStyle = color(shades[at]);
    pen.context.fill(path);
  });

  const open = rows.findIndex((it) => it.file === openFile);
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(18 / tall)));
  rows.forEach(({ name, values }, row) => {
    const [most, middle] = [
      Math.max(...values.map(Number), 0),
      clamp((row + 0.5) * tall, 6, bottom),
    ];
    const length = Math.max(share(most) * 56, 2);
    pen.box(
      row === open ? "ink" : "rest",
      x(columns) + 10,
      Math.floor(row * tall),
      length,
      Math.max(tall - 1, 1),
    );
    if (row === open || (row % every === 0 && Math.abs(row - open) * tall > 13)) {
      const ink = row === open ? "ink" : "dim";
      pen.text(name, left - 8, middle, { align: "right", ink });
      if (row === open || every === 1)
        pen.text(format(most), pen.width, middle, { align: "right", ink });
    }
  });
  const stride = [1, 2, 5, 10, 20, 50].find((it) => it * wide >= 70) ?? 100;
  for (let column = 0; column < columns; column++) {
    if (column === 0 || ((column + 1) % stride === 0 && column * wide > 60)) {
      const step = column === 0 ? 1 : Math.min((column + 1) * width, steps);
      pen.text(`step ${grouped(step)}`, x(column + 0.5), bottom + 12, { align: "center" });
    }
  }
  if (cursor) {
    pen.context.strokeStyle = color("bad");
    pen.context.lineWidth = 2;
    pen.context.strokeRect(x(cursor.column), cursor.row * tall, wide, Math.max(tall, 2));
  }
}

/**
 * @param {Heat} heat
 * @param {number} column
 */
function stepsOf({ width, steps }, column) {
  return [column * width + 1, Math.min((column + 1) * width, steps)];
}

/**
 * @param {number} row
 * @param {number} column
 */
function point(row, column) {
  if (!heat) return;
  const { columns, left, tall, wide } = layout(heat);
  cursor = { row: clamp(row, 0, heat.rows.length - 1), column: clamp(column, 0, columns - 1) };
  const { name, values } = heat.rows[cursor.row];
  const [[first, last], value] = [stepsOf(heat, cursor.column), values[cursor.column] ?? null];
  const { x, top } = canvas.getBoundingClientRect();
  const steps =
    first === last ? `step ${grouped(first)}` : `steps ${grouped(first)} to ${grouped(last)}`;
  tip({ clientX: x + left + (cursor.column + 1) * wide, clientY: top + cursor.row * tall }, [
    make("span", "", `${name.replace(/^rank/, "Rank")}, ${steps}`),
    make("b", "", value === null ? "no data" : format(value)),
  ]);
  draw();
}

async function open() {
  if (!heat || !cursor) return;
  const { file, device } = heat.rows[cursor.row];
  const [first_step, last_step] = stepsOf(heat, cursor.column);
  const place = await ask("locate", { file, device, first_step, last_step });
  const [from, to] = place?.range ?? [null, null];
  if (place) change({ ...NOWHERE, file, device, axis: "events", at: place.moment, from, to }, true);
}

canvas.onpointermove = ({ offsetX, offsetY }) => {
  if (!heat) return;
  const { left, tall, wide, columns } = layout(heat);
  const { rows } = heat;
  const column = clamp(Math.floor((offsetX - left) / wide), 0, columns - 1);
  // When several ranks share a pixel, the highest value is the visible one, so select that rank.
  const first = clamp(Math.floor(offsetY / tall), 0, rows.length - 1);
  const values = rows.slice(first, first + Math.ceil(1 / tall)).map((it) => it.values[column] ?? 0);
  point(first + values.indexOf(Math.max(...values)), column);
};
canvas.onclick = open;
canvas.onpointerleave = canvas.onblur = () => {
  cursor = undefined;
  hideTip();
  draw();
};
canvas.onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[
    event.key
  ];
  const { row, column } = cursor ?? {
    row: heat?.rows.findIndex((it) => it.file === openFile) ?? 0,
    column: 0,
  };
  if (move) point(row + move[0], column + move[1]);
  else if (event.key === "Enter") open();
  else return;
  event.preventDefault();
};
