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

const FOCUSABLE = "button, summary, input";

/**
 * Like `fill`, but it keeps the keyboard focus on the same control. So the refresh of a running
 * job does not disturb its reader.
 * @param {HTMLElement} element
 * @param {Child[]} children
 */
export function refill(element, ...children) {
  const controls = (/** @type {HTMLElement} */ it) => [
    .../** @type {NodeListOf<HTMLElement>} */ (it.querySelectorAll(FOCUSABLE)),
  ];
  const old = controls(element);
  const focused = old.find((it) => it === document.activeElement);
  fill(element, ...children);
  if (!focused) return;
  const now = controls(element);
  const same = focused.dataset.key
    ? now.find((it) => it.dataset.key === focused.dataset.key)
    : now[old.indexOf(focused)];
  same?.focus({ preventScroll: true });
}

/** Whether the user has opened or closed each fold, by its key. */
const folds = new Map();

/**
 * A `details` element that stays as the user left it when it is made again. Its content is made only
 * once it is open.
 * @param {string} key
 * @param {boolean} isUsuallyOpen
 * @param {Child[]} summary
 * @param {() => Child[]} content
 */
export function fold(key, isUsuallyOpen, summary, content) {
  const title = make("summary", "", ...summary);
  const details = Object.assign(make("details", "", title), {
    open: folds.get(key) ?? isUsuallyOpen,
  });
  const complete = () => {
    if (details.childElementCount === 1) details.append(make("div", "", ...content()));
  };
  title.dataset.key = key;
  title.onclick = () => {
    folds.set(key, !details.open);
    complete();
  };
  if (details.open) complete();
  return details;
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
