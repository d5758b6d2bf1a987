// Helpers that build DOM elements. Names come from untrusted files, so strings are always inserted
// as text and never as HTML.

/** @typedef {Node | string | null | false | undefined} Child */

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 */
export function make(tag, classes = "", ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(
    ...children.filter((it) => it !== null && it !== false && it !== undefined),
  );
}

/**
 * @param {string} classes
 * @param {() => void} act
 * @param {Child[]} children
 */
export function button(classes, act, ...children) {
  return Object.assign(make("button", classes, ...children), { type: "button", onclick: act });
}

/**
 * Renders a message, with the text between backticks as code.
 * @param {string} text
 */
export function sentence(text) {
  return make("span", "", ...text.split("`").map((it, at) => (at % 2 ? make("code", "", it) : it)));
}

/** @param {string} color */
export function swatch(color) {
  const element = make("i", "swatch");
  element.style.background = `var(--${color})`;
  return element;
}

/**
 * Shows a group of buttons, one of which is pressed. The buttons are rebuilt only when the options
 * change, so that they keep the keyboard focus.
 * @param {string} id
 * @param {string[][]} options pairs of a value and its label
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function choice(id, options, chosen, choose) {
  const group = byId(id);
  if (group.dataset.options !== String(options)) {
    group.dataset.options = String(options);
    fill(group, ...options.map(([value, label]) => button("", () => choose(value), label)));
  }
  group.hidden = options.length < 2;
  options.forEach(([value], at) => {
    group.children[at].setAttribute("aria-pressed", String(value === chosen));
  });
}

/**
 * Shows a tooltip with these lines next to a point in the window. With no lines, it hides it.
 * @param {{ clientX: number, clientY: number }} point
 * @param {(Child[] | false | null)[]} lines
 */
export function tip({ clientX, clientY }, ...lines) {
  const box = byId("tip");
  fill(box, ...lines.map((line) => line && make("p", "", ...line)));
  box.hidden = lines.length === 0;
  Object.assign(box.style, { left: "0", top: "0" });
  const { width, height } = box.getBoundingClientRect();
  const left = clientX + 16 + width < innerWidth ? clientX + 16 : clientX - 16 - width;
  box.style.left = `${Math.max(4, left)}px`;
  box.style.top = `${Math.max(4, Math.min(clientY + 14, innerHeight - height - 8))}px`;
}

export function hideTip() {
  byId("tip").hidden = true;
}
