// Live memory as the tree of the job's modules.

import { fold, make, refill } from "./dom.js";
import { size, words } from "./format.js";

/**
 * @param {HTMLElement} panel
 * @param {LayerNode[]} models
 */
export function layers(panel, models) {
  const whole = models.reduce((sum, it) => sum + it.bytes, 0);
  const rows = models.map((it, at) => branch(it, whole, "layers", at === 0));
  refill(
    panel,
    make("div", "tree", ...rows),
    whole === 0 && make("p", "caption", "Nothing to show."),
  );
}

/**
 * @param {LayerNode} node
 * @param {number} whole
 * @param {string} parent the key of the node's parent
 * @param {boolean} isOpen
 * @returns {HTMLElement}
 */
function branch(node, whole, parent, isOpen) {
  const parts = Object.entries(node.kinds).map(([kind, bytes]) => {
    const part = Object.assign(make("i"), { title: `${words(kind)} ${size(bytes)}` });
    Object.assign(part.style, { width: `${(bytes / whole) * 100}%`, background: `var(--${kind})` });
    return part;
  });
  const row = [
    make("span", "code", node.name || "outside any module"),
    make("span", "dim", node.class === node.name ? "" : node.class),
    make("b", "", size(node.bytes)),
    make("span", "kinds", ...parts),
  ];
  if (node.children.length === 0) return make("div", "leaf", ...row);
  const key = `${parent}.${node.name}`;
  return fold(key, isOpen, row, () =>
    node.children.map((it) => branch(it, whole, key, node.children.length === 1)),
  );
}
