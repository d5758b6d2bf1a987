// The view state, which is stored in the URL after the `#`.

const DEFAULTS = {
  file: /** @type {number | null} */ (null),
  device: "",
  axis: "events",
  stack: "kind",
  from: /** @type {number | null} */ (null),
  to: /** @type {number | null} */ (null),
  at: /** @type {number | null} */ (null),
  block: /** @type {number | null} */ (null),
  call: /** @type {number | null} */ (null),
  other: /** @type {number | null} */ (null),
  tab: "table",
  search: "",
  frames: "",
  metric: "requested",
  theme: "",
};

/** @type {Record<string, string[]>} */
const CHOICES = {
  axis: ["events", "time"],
  stack: ["kind", "site"],
  tab: ["table", "flame", "layers", "segments"],
  frames: ["all"],
  metric: ["requested", "reserved", "host", "pause", "duration"],
  theme: ["light", "dark"],
};

/** Resets the parts of the view state that apply to only one device. */
export const NOWHERE = { from: null, to: null, at: null, block: null, call: null, search: "" };

export const view = { ...DEFAULTS };

let onChange = () => {};
let timer = 0;

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(DEFAULTS).map(([key, usual]) => {
    const text = given.get(key);
    if (!text || CHOICES[key]?.includes(text) === false) return [key, usual];
    if (usual !== null) return [key, text.slice(0, 200)];
    const number = key === "from" || key === "to" ? Number(text) : Math.floor(Number(text));
    return [key, number >= 0 && number <= Number.MAX_SAFE_INTEGER ? number : null];
  });
  Object.assign(view, Object.fromEntries(entries));
}

function address() {
  const usual = new Map(Object.entries(DEFAULTS));
  const changed = Object.entries(view).filter(([key, value]) => value !== usual.get(key));
  return `#${new URLSearchParams(changed.map(([key, value]) => [key, String(value)]))}`;
}

/**
 * Updates the view state. With `isJump`, the browser's Back button can undo the change.
 * @param {Partial<typeof DEFAULTS>} changes
 */
export function change(changes, isJump = false) {
  clearTimeout(timer);
  if (isJump) history.replaceState(null, "", address());
  Object.assign(view, changes);
  if (isJump) history.pushState(null, "", address());
  // Browsers reject history updates on every frame, so wait until the changes stop.
  else timer = setTimeout(() => history.replaceState(null, "", address()), 120);
  onChange();
}

/** @param {() => void} listener */
export function watch(listener) {
  onChange = listener;
  read();
  addEventListener("popstate", () => {
    clearTimeout(timer);
    // The theme is a preference, and no part of the history.
    const { theme } = view;
    read();
    if (theme) view.theme = theme;
    history.replaceState(null, "", address());
    listener();
  });
}
