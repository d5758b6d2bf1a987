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
  path: string;
  device: string;
  name: string;
  product: string | null;
  headline: string;
  failed: boolean;
  figures: [string, string][];
  advice: string[];
  causes: [string, string][];
}

interface Finding {
  kind: string;
  fatal: boolean;
  process: string | null;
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
  is_one_job: boolean;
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
  has_layers: boolean;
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
  id: number;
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
  outside: (number | null)[];
  jumps: Span<number>[];
  is_search: boolean;
  on_other_axis: [number, number];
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

interface Stack {
  own: Site[];
  library: Site[];
  native: Site[];
  source: [number, string][];
}

interface Occasion {
  moment: number;
  step: number | null;
  elapsed_us: number | null;
  site: Site | null;
  next_site: Site | null;
}

interface Block {
  bytes: number;
  kind: string;
  facts: {
    shape: number[] | null;
    dtype: string | null;
    layer: string | null;
    model: string | null;
    forward_site: Site | null;
  };
  allocated: Occasion | null;
  freed: Occasion | null;
  stack: Stack;
}

interface LayerNode {
  name: string;
  class: string | null;
  bytes: number;
  kinds: Record<string, number>;
  children: LayerNode[];
}

interface Change {
  delta_bytes: number;
  before_bytes: number;
  after_bytes: number;
  attribution: Holder["attribution"];
  site: Site | null;
}

interface Diff {
  delta_bytes: number;
  changes: Change[];
  notes: string[];
}

interface StackShare {
  bytes: number;
  blocks: number;
  kind: string;
  frames: Stack;
}

interface FlameNode {
  id: number;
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
  rows: { file: number; name: string; device: string; values: (number | null)[] }[];
}

interface Answers {
  version: number;
  run: Run;
  heat: Heat;
  cures: Cures;
  block: Block | null;
  layers: LayerNode[];
  compare: { sides: { headline: string; outline: Outline; window: Columns }[]; diff: Diff };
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
