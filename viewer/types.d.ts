// The types of the server's responses. The crates `analysis` and `server` document each field.

interface Site {
  file: string;
  line: number | null;
  function: string | null;
}

interface Holder {
  bytes: number;
  blocks: number;
  attribution: "site" | "before_history" | "no_stack" | "unlisted";
  site: Site | null;
  kind: string | null;
  inside: Holder[];
}

interface Device {
  file: number;
  device: string;
  name: string;
  product: string | null;
  headline: string;
  failed: boolean;
  figures: [string, string][];
  advice: string[];
}

interface Finding {
  kind: string;
  fatal: boolean;
  rank: number | null;
  message: string;
  device: number | null;
}

interface Cure {
  kind: string;
  saved_bytes: number;
  message: string;
}

interface Cures {
  cures: Cure[];
  plan: { message: string; cures: Cure[] } | null;
  notes: string[];
}

interface Run {
  version: number;
  title: string;
  running: boolean;
  outcome: "running" | "finished" | "stopped" | "failed" | "killed" | "unknown";
  outcome_message: string | null;
  ranks: number;
  lead: number | null;
  devices: Device[];
  findings: Finding[];
  notes: string[];
}

interface Outline {
  moments: number;
  duration_us: number | null;
  peak: number;
  oom: number | null;
  caches: boolean;
  capacity_bytes: number | null;
  kinds_inferred: boolean;
  steps_inferred: boolean;
  short_files: Record<string, string>;
}

interface Band {
  color: string;
  label: string;
  detail: string | null;
  unused: boolean;
}

interface Span<T> {
  from: number;
  to: number;
  value: T;
}

interface Allocation {
  from: number;
  to: number;
  moment: number;
  bytes: number;
  band: number;
  kind: string;
  site: Site | null;
}

interface Columns {
  from: number;
  to: number;
  ceiling: number;
  ticks: [number, string][];
  moments: (number | null)[];
  requested: number[];
  reserved: number[];
  legend: Band[];
  bands: number[][];
  elapsed_us: number[];
  step_numbers: number[];
  steps: Span<number>[];
  phases: Span<string>[];
  pauses: Span<number>[];
  ooms: Span<number>[];
  allocations: Allocation[];
}

interface Moment {
  moment: number;
  elapsed_us: number | null;
  step: [number, boolean] | null;
  phase: string | null;
  event: string | null;
  requested_bytes: number;
  reserved_bytes: number;
  bands: [number[], number[]];
  matched_bytes: number;
  holders: Holder[];
  more: number;
}

interface StackShare {
  bytes: number;
  blocks: number;
  kind: string;
  frames: [Site, boolean][];
}

interface FlameNode {
  depth: number;
  start: number;
  bytes: number;
  site: Site | null;
  kind: string | null;
  own: boolean;
}

interface Piece {
  offset: number;
  bytes: number;
  blocks: number;
  kind: string;
  place: number | null;
  pending: boolean;
}

interface Segment {
  address: string;
  stream: string;
  bytes: number;
  free_bytes: number;
  expandable: boolean;
  private: boolean;
  pieces: Piece[];
}

interface SegmentMap {
  reserved_bytes: number;
  pinned_bytes: number;
  empty_bytes: number;
  largest_free_bytes: number;
  segments: Segment[];
  places: string[];
  pins: Holder[];
}

interface Heat {
  metrics: string[];
  width: number;
  steps: number;
  scale: [number, number];
  rows: { file: number; rank: number; device: string; values: (number | null)[] }[];
}

interface Answers {
  version: number;
  run: Run;
  heat: Heat;
  cures: Cures;
  outline: Outline;
  window: Columns;
  moment: Moment;
  stacks: StackShare[];
  flame: { bytes: number; nodes: FlameNode[] };
  segments: SegmentMap;
  locate: { moment: number; range: [number, number] | null; search: string };
}

/** What the page is showing. */
interface Scene {
  run: Run;
  device: Device;
  outline: Outline;
  /** Identifies the device in a query. `version` changes when the server rereads the run. */
  key: { file: number; device: string; version: number };
}
