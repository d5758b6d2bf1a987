// Draws the allocator's segments end to end over several lines, and lists the sites whose blocks
// keep the free space in them from being released.

import { Pen } from "./canvas.js";
import { button, fill, hideTip, make, refill, swatch, tip } from "./dom.js";
import { counted, holderName, size, words } from "./format.js";
import { change } from "./state.js";

const LINES = 10;
const LINE = 27;
const GAP = 3;

/**
 * @param {HTMLElement} panel
 * @param {SegmentMap} map
 */
export function segments(panel, map) {
  if (map.segments.length === 0)
    return fill(panel, make("p", "caption", "The allocator holds nothing."));
  const canvas = make("canvas");
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", "Map of the segments");
  const kinds = [...new Set(map.segments.flatMap((it) => it.pieces.map((piece) => piece.kind)))];
  const legend = make(
    "ul",
    "legend",
    make(
      "li",
      "",
      make("i", "swatch hatched"),
      "free, in partly used segments",
      make("b", "", size(map.pinned_bytes)),
    ),
    make("li", "", swatch("cache"), "empty segments", make("b", "", size(map.empty_bytes))),
    ...kinds.map((it) => make("li", "", swatch(it), words(it))),
  );
  const pin = (/** @type {Holder} */ holder) => {
    const name = holderName(holder);
    const element = button(
      "",
      () => change({ tab: "table", search: holder.site ? name : "" }, true),
      make("b", "", size(holder.bytes)),
      make("span", "code", name),
      make("span", "dim", counted(holder.blocks, "block")),
    );
    element.onpointerenter = element.onfocus = () =>
      draw(canvas, map, holder.site ? map.places.indexOf(name) : null);
    element.onpointerleave = element.onblur = () => draw(canvas, map);
    return make("li", "", element);
  };
  const caption = `${size(map.reserved_bytes)} in ${counted(map.segments.length, "segment")}. The largest free piece is ${size(map.largest_free_bytes)}. A segment can be released only when it is empty.`;
  const pins = make(
    "div",
    "",
    make(
      "h3",
      "",
      map.pins.length
        ? "Blocks that keep free space reserved"
        : "No blocks keep free space reserved",
    ),
    make("ul", "pins", ...map.pins.map(pin)),
  );
  refill(
    panel,
    make("div", "segments", make("div", "", make("p", "caption", caption), canvas, legend), pins),
  );
  draw(canvas, map);
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {SegmentMap} map
 * @param {number | null} [lit] the index in `map.places` of the site to highlight
 */
function draw(canvas, map, lit) {
  const width = canvas.clientWidth;
  if (width === 0) return;
  const scale = (width * LINES) / map.segments.reduce((sum, it) => sum + it.bytes, 0);
  let end = 0;
  // Each segment's start, in pixels along one long line that wraps. Gaps take no extra space, and
  // segments that are too short to see get none.
  const starts = map.segments.map(({ bytes }) => {
    end += bytes * scale;
    return end - bytes * scale;
  });
  const pen = new Pen(canvas, LINES * LINE);
  /** @type {(color: string, start: number, length: number, opacity?: number) => void} */
  const stretch = (color, start, length, opacity) => {
    for (
      let line = Math.floor(start / width);
      line < LINES && line * width < start + length;
      line++
    ) {
      const [x, y] = [start - line * width, line * LINE];
      pen.box(color === "pinned" ? "cache" : color, x, y, length, LINE - 5, opacity);
      if (color === "pinned") pen.hatch(x, y, length, LINE - 5);
    }
  };
  map.segments.forEach(({ bytes, pieces }, at) => {
    stretch(pieces.length ? "pinned" : "cache", starts[at], bytes * scale);
    for (const piece of pieces) {
      const opacity = lit === undefined || lit === piece.place ? 1 : 0.25;
      stretch(
        piece.kind,
        starts[at] + piece.offset * scale,
        Math.max(piece.bytes * scale + 0.6, 1.5),
        opacity,
      );
    }
  });
  map.segments.forEach(({ bytes }, at) => {
    if (at > 0 && bytes * scale > 2 * GAP) stretch("card", starts[at] - GAP, GAP);
  });

  canvas.onpointerleave = hideTip;
  canvas.onpointermove = (event) => {
    const along = Math.floor(event.offsetY / LINE) * width + event.offsetX;
    const at = Math.max(
      starts.findLastIndex((it) => it <= along),
      0,
    );
    const [segment, offset] = [map.segments[at], (along - starts[at]) / scale];
    const piece = segment.pieces.findLast(
      (it) => offset >= it.offset - 1 / scale && offset <= it.offset + it.bytes + 2 / scale,
    );
    const traits = [
      `stream ${segment.stream}`,
      segment.expandable && "expandable",
      segment.private && "private pool",
    ];
    tip(
      event,
      piece
        ? [
            swatch(piece.kind),
            piece.blocks > 1 ? counted(piece.blocks, "small block") : words(piece.kind),
            make("b", "", size(piece.bytes)),
          ]
        : null,
      piece && piece.place !== null ? [make("span", "code", map.places[piece.place])] : null,
      piece?.pending ? ["Freed, and waiting for a stream"] : null,
      [
        make("span", "", `Segment of ${size(segment.bytes)}`),
        make("b", "", `${size(segment.free_bytes)} free`),
      ],
      [make("span", "dim", [segment.address, ...traits].filter(Boolean).join(", "))],
    );
  };
}
