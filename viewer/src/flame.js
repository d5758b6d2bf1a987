// The flame graph: live memory as a tree of calls, with the outermost call at the top.

import { button, hideTip, make, refill, swatch, tip } from "./dom.js";
import { place, size, words } from "./format.js";
import { change, view } from "./state.js";

const ROW = 23;

/**
 * @param {HTMLElement} panel
 * @param {Answers["flame"]} answer
 */
export function flame(panel, answer) {
  const root = answer.nodes.find((it) => it.id === view.call);
  const [left, whole] = [root?.start ?? 0, root?.bytes ?? answer.bytes];
  const graph = make("div", "flame");
  let depth = 0;
  for (const node of answer.nodes) {
    const [start, end] = [
      Math.max(node.start, left),
      Math.min(node.start + node.bytes, left + whole),
    ];
    if (end - start <= whole / 1000) continue;
    const name = node.site?.function ?? "no stack";
    const zoom = () => {
      hideTip();
      change({ call: node === root ? null : node.id }, true);
    };
    const element = button(
      node.own ? "own" : "",
      zoom,
      name,
      node.site?.line ? make("small", "", place(node.site)) : null,
    );
    if (node === root) element.setAttribute("aria-current", "true");
    element.dataset.key = String(node.id);
    element.setAttribute("aria-description", size(node.bytes));
    element.style.setProperty("--tone", `var(--${node.kind ?? "rest"})`);
    Object.assign(element.style, {
      top: `${node.depth * ROW}px`,
      left: `${((start - left) / whole) * 100}%`,
      width: `${((end - start) / whole) * 100}%`,
    });
    if (end - start < whole / 60) element.style.color = "transparent";
    const describe = (/** @type {{ clientX: number, clientY: number }} */ point) =>
      tip(
        point,
        [
          make("b", "", name),
          make("b", "", `${size(node.bytes)}, ${((node.bytes / answer.bytes) * 100).toFixed(1)}%`),
        ],
        node.site?.line ? [make("span", "code dim", `${node.site.file}:${node.site.line}`)] : null,
        node.kind !== null && [swatch(node.kind), words(node.kind)],
      );
    element.onpointermove = describe;
    element.onfocus = () => {
      const { left, bottom } = element.getBoundingClientRect();
      if (element.matches(":focus-visible")) describe({ clientX: left, clientY: bottom - 10 });
    };
    element.onpointerleave = element.onblur = hideTip;
    graph.append(element);
    depth = Math.max(depth, node.depth + 1);
  }
  graph.style.height = `${depth * ROW}px`;

  const all = Object.assign(make("input"), { type: "checkbox", checked: view.frames === "all" });
  all.onchange = () => change({ frames: all.checked ? "all" : "" });
  const advice = root
    ? "Click the same call again to zoom out."
    : "Click a call to zoom in on it. Your own code is bold.";
  refill(
    panel,
    make(
      "p",
      "caption",
      answer.bytes ? `The full width is ${size(whole)}. ${advice}` : "Nothing to show.",
      make("label", "", all, " Show torch and C++ frames"),
    ),
    graph,
  );
}
