// Elements. Names come from strangers' files, so all text goes in as text.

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

/** @param {string} color */
export function swatch(color) {
  const element = make("i", "swatch");
  element.style.background = `var(--${color})`;
  return element;
}

/**
 * Shows buttons of which one is pressed. They are kept while they can be, and so is the focus.
 * @param {string} id
 * @param {string[][]} options each a value and its label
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
 * Shows lines beside a point of the window, or with none hides them.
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
