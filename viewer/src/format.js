// Formats numbers and source locations in the same way as the command line.

const GROUPED = new Intl.NumberFormat("en-US");
/** Number formats, indexed by the number of decimals. They round in the same way as Rust. */
const FIXED = [0, 1, 2].map(
  (digits) =>
    new Intl.NumberFormat("en-US", {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      useGrouping: false,
      roundingMode: "halfEven",
    }),
);

/** @param {number} bytes */
export function size(bytes) {
  const power = [3, 2, 1].find((it) => bytes >= 1024 ** it);
  if (!power) return `${bytes} B`;
  const value = bytes / 1024 ** power;
  const digits = Number(value < 9.995) + Number(value < 99.95);
  return `${FIXED[digits].format(value)} ${["KiB", "MiB", "GiB"][power - 1]}`;
}

/** @param {number} count */
export function grouped(count) {
  return GROUPED.format(count);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Formats a duration with enough digits to distinguish times that are `grain` microseconds apart.
 * @param {number} micros
 */
export function duration(micros, grain = micros / 200) {
  if (micros < 1000) return `${Math.round(micros)} µs`;
  const [scale, unit] = micros < 1e6 ? [1e3, "ms"] : [1e6, "s"];
  const digits = Math.min(Math.max(Math.ceil(Math.log10(scale / grain)), 0), Math.log10(scale));
  if (micros < 6e8 || grain < 6e7) return `${(micros / scale).toFixed(digits)} ${unit}`;
  const minutes = Math.round(micros / 6e7);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {string | null} kind */
export function words(kind) {
  return (kind ?? "").replaceAll("_", " ");
}

/** @type {Map<string, string>} */
let shortFiles = new Map();

/** @param {Outline} outline It names the files that need a folder to be told apart. */
export function useShortFiles(outline) {
  shortFiles = new Map(Object.entries(outline.short_files));
}

/** @param {Site} site */
export function place({ file, line, function: name }) {
  const base = shortFiles.get(file) ?? file.split(/[\\/]/).pop() ?? "";
  return line === null ? (name ?? base) : `${base}:${line}`;
}

/** @param {Holder | Change} holder */
export function holderName({ site, attribution }) {
  if (site) return place(site);
  if (attribution === "before_history") return "before the recording";
  return attribution === "unlisted" ? "not listed, to stay under the size cap" : "no Python stack";
}
