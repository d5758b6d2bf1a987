"""The commands' answers as typed objects. Each field is the `--json` key of the same name."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Site:
    """A line of code. When grouping by file, only `file` is set."""

    file: str
    line: int | None
    function: str | None
    code: str | None


@dataclass(frozen=True, kw_only=True)
class KeptBy:
    """The Python object that keeps some memory alive.

    `through` is "tensor", "view" or "graph". `root` is "variable", "traceback", "garbage" or
    "frozen_garbage".
    """

    path: str
    through: str
    root: str


@dataclass(frozen=True, kw_only=True)
class BlockFacts:
    """What most of the bytes of some memory have in common. A snapshot has none of these facts.

    `layer` is a path from `named_modules()` of `model`, with a `*` for an index that varies.
    """

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    layer: str | None = None
    model: str | None = None
    forward_site: Site | None = None
    recomputed: bool = False
    kept_by: KeptBy | None = None
    host_memory: str | None = None


@dataclass(frozen=True, kw_only=True)
class Holder(BlockFacts):
    """Live memory from one place.

    `attribution` is "site", or says why there is none: "before_history", "no_stack", "unlisted", or
    "group" for a module, layer, tensor, kind or phase, which has a `name`. `kind` is that of most
    of it. `inside` has its largest shares: a group's by site, and a site's by the library line that
    it called into.
    """

    bytes: int
    blocks: int
    attribution: str
    site: Site | None
    name: str | None
    kind: str | None
    inside: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Something in the job that takes memory. `bytes` is what its cure frees.

    `site` is the line to change, and `holder` is the variable that keeps the memory.
    """

    kind: str
    bytes: int
    site: Site | None
    holder: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class Oom:
    """A request that failed. `cause` is the allocator's state, and `causes` say what to change."""

    bytes: int
    device_free_bytes: int | None
    step: int | None
    site: Site | None
    phase: str = "other"
    request: BlockFacts = field(default_factory=BlockFacts)
    survived: bool
    cause: str
    message: str
    causes: tuple[Cause, ...] = ()
    requested_bytes: int
    reserved_bytes: int
    holders: tuple[Holder, ...] = field(repr=False)
    culprits: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What to do about unused cache: a replayed `setting`, or a `stream` that strands it."""

    setting: str | None
    stream: int | None
    bytes: int | None
    message: str


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The verdict of a dry run. `fits` is None if the job failed for another reason, if it was cut
    short, or if the answer depends on something that the dry run had to guess or to estimate.

    `needed_bytes` is the smallest device on which the job runs, also if it does not fit. Where it
    rests on estimates, a real GPU needs between `min_needed_bytes` and `max_needed_bytes`.
    """

    fits: bool | None
    overhead_bytes: int
    spare_bytes: int
    needed_bytes: int | None = None
    min_needed_bytes: int | None = None
    max_needed_bytes: int | None = None
    torch_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Loop:
    """A loop that calls a model with no backward pass. `mode` is "train" or "eval"."""

    site: Site | None
    module: str | None
    iterations: int
    autograd: bool
    mode: str | None


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """One device of one process, at its peak of requested bytes."""

    rank: int
    pid: int | None
    device_type: str
    device_index: int
    peak_requested_bytes: int
    peak_step: int | None
    kinds_inferred: bool
    holders: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Cure:
    """One change to the job, and the peak after it.

    `layers`, `batch_size`, `ranks` and `setting` are set only for the kinds that they apply to.
    """

    kind: str
    saved_bytes: int
    peak_requested_bytes: int
    min_peak_requested_bytes: int
    max_peak_requested_bytes: int
    site: Site | None
    layers: tuple[str, ...]
    batch_size: int | None
    ranks: int | None
    setting: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class DeviceReport(DevicePeak):
    """One device of one process, over the whole recording. It lists only the largest holders."""

    simulated: bool
    name: str | None
    capacity_bytes: int | None
    fit: Fit | None
    steps: int
    events: int
    peak_reserved_bytes: int
    headroom_bytes: int | None
    final_requested_bytes: int
    final_reserved_bytes: int
    ooms: int
    last_oom: Oom | None
    best_cure: Cure | None = None
    causes: tuple[Cause, ...] = ()
    advice: tuple[Advice, ...]
    timeline: tuple[int | None, ...] = field(repr=False)
    peak_timeline: tuple[int, ...] = field(default=(), repr=False)
    step_peaks: tuple[int, ...] = field(default=(), repr=False)
    loops: tuple[Loop, ...] = ()
    kinds: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that went wrong."""

    kind: str
    rank: int
    bytes: int | None
    site: Site | None
    message: str


@dataclass(frozen=True, kw_only=True)
class RankPauses:
    """One process's time in Python's collector, after its first step."""

    rank: int
    pause_us: int
    longest_us: int


@dataclass(frozen=True, kw_only=True)
class GcPauses:
    """What Python's collector cost the job, in which every rank waits for the slowest."""

    elapsed_us: int
    lost_us: int
    ranks: tuple[RankPauses, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class File:
    """A file that was read. `kind` is "capture" or "snapshot"."""

    path: str
    rank: int
    kind: str
    program: str | None
    host: str | None
    pid: int | None
    mesh: dict[str, int] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class Unreadable:
    """A file that could not be read, and why."""

    path: str
    message: str


@dataclass(frozen=True, kw_only=True)
class _Answer:
    schema: int
    unreadable: tuple[Unreadable, ...]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        problems = (f"Could not read {file.path}: {file.message}" for file in self.unreadable)
        return "\n".join([self._text, *problems])


@dataclass(frozen=True, kw_only=True)
class LoggedOom:
    """An out-of-memory message in a log. `reading` is what its figures show, such as "full"."""

    path: str
    line: int
    rank: int | None
    site: Site | None
    bytes: int | None
    allocated_bytes: int | None
    unused_bytes: int | None
    outside_bytes: int | None
    device_free_bytes: int | None
    capacity_bytes: int | None
    reading: str
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(_Answer):
    """What `memgauge report` says. Printing it gives the command's text.

    `outcome` is "running", "finished", "stopped" (by `--steps`), "failed", "killed" or "unknown".
    """

    outcome: str
    outcome_message: str | None
    devices: tuple[DeviceReport, ...]
    findings: tuple[Finding, ...]
    gc: GcPauses | None
    notes: tuple[str, ...]
    files: tuple[File, ...]
    logs: tuple[LoggedOom, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class Peak(_Answer):
    """What `memgauge peak` says. Printing it gives the command's text."""

    by: str
    devices: tuple[DevicePeak, ...]


@dataclass(frozen=True, kw_only=True)
class Leak:
    """A line that keeps gaining memory. `holder` is the variable, in words, if a session saw it."""

    rank: int
    device_type: str
    device_index: int
    site: Site | None
    bytes_per_step: int
    bytes: int
    steps_until_full: int | None
    holder: str | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Leaks(_Answer):
    """What `memgauge leaks` says. Unless it is `conclusive`, the notes say what is lacking."""

    conclusive: bool
    steps: int
    iterations: int = 0
    steps_inferred: bool
    leaks: tuple[Leak, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Change:
    """One site's bytes at two peaks."""

    delta_bytes: int
    before_bytes: int
    after_bytes: int
    attribution: str
    site: Site | None
    before: BlockFacts = field(default_factory=BlockFacts)
    after: BlockFacts = field(default_factory=BlockFacts)
    inside: tuple[Change, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(_Answer):
    """What `memgauge diff` says."""

    before: DevicePeak
    after: DevicePeak
    delta_bytes: int
    changes: tuple[Change, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """One check. `passed` is None if there is too little to go on."""

    name: str
    passed: bool | None
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Check(_Answer):
    """What `memgauge check` says. It is true only if every check passed and every file was read."""

    passed: bool | None
    checks: tuple[Verdict, ...]

    def __bool__(self) -> bool:
        return bool(self.passed) and not self.unreadable


@dataclass(frozen=True, kw_only=True)
class Match:
    """How well a replay under the recorded settings reproduces the trace."""

    exact: bool
    requests: int
    same_placements: int
    peak_reserved_bytes: int
    replayed_reserved_bytes: int


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One replay. An empty `setting` means the defaults."""

    setting: str
    peak_reserved_bytes: int
    retries: int
    driver_calls: int
    oom: bool
    smallest_capacity_bytes: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Tune(_Answer):
    """What `memgauge tune` says. The first candidate is as recorded."""

    rank: int
    device_type: str
    device_index: int
    limit_bytes: int | None
    peak_requested_bytes: int
    recorded: Match
    candidates: tuple[Candidate, ...]
    best: str | None
    variable: str
    message: str
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The cheapest combination of cures that fits a device."""

    capacity_bytes: int
    fits: bool | None
    cures: tuple[Cure, ...]
    peak_requested_bytes: int | None
    needed_bytes: int | None
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Cures(_Answer):
    """What `memgauge advise` says. The cure that saves most comes first."""

    rank: int
    device_type: str
    device_index: int
    peak_requested_bytes: int
    is_lower_bound: bool
    cures: tuple[Cure, ...]
    plan: Plan | None
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FitTrial:
    """One of the dry runs that `memgauge fit` made."""

    values: dict[str, int | str]
    fits: bool | None
    peak_reserved_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """The largest value that fits one GPU, for one combination of the listed values."""

    gpu: str
    values: dict[str, int | str]
    fits: bool | None
    peak_reserved_bytes: int | None
    spare_bytes: int | None
    margin_bytes: int
    retries: int | None
    values_without_retries: dict[str, int | str] | None
    command: str | None
    capture: str | None
    error: str | None
    advice: Cures | None = field(repr=False)
    trials: tuple[FitTrial, ...] = field(repr=False)
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FitSearch:
    """What `memgauge fit` says."""

    schema: int
    runs: int
    results: tuple[FitResult, ...]
