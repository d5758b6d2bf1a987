// The top of the page: the headline, the key figures and the findings.

import { ask } from "./api.js";
import { button, byId, fill, make, refill, sentence } from "./dom.js";
import { change, NOWHERE } from "./state.js";

const FIRST_FINDINGS = 3;

/** @type {Record<string, string>} */
const METRICS = { gc_stall: "pause", host_growth: "host", imbalance: "requested" };

let showsAll = false;
let shown = "";

/**
 * @param {Run} run
 * @param {Device | undefined} device
 */
export function showSummary(run, device) {
  document.title = `${run.title} · memgauge`;
  fill(byId("title"), [run.title, device?.product].filter(Boolean).join(" · "));
  byId("live").hidden = !run.running;
  fill(
    byId("headline"),
    device?.headline ?? (run.ranks ? "No memory was recorded." : "Waiting for the job to start…"),
  );
  byId("headline").classList.toggle("failed", device?.failed ?? false);
  fill(byId("outcome"), run.outcome_message ?? "");
  byId("outcome").classList.toggle("failed", ["failed", "killed"].includes(run.outcome));
  const figure = (/** @type {string[]} */ [label, value]) =>
    make("div", "", make("dt", "", label), make("dd", "", value));
  fill(byId("figures"), ...(device?.figures ?? []).map(figure));
  fill(byId("notes"), ...run.notes.map((it) => make("li", "", it)));
  showDevices(run, device);
  showFindings(run, device?.advice ?? []);
}

/**
 * @param {Run} run
 * @param {Device | undefined} device
 */
function showDevices(run, device) {
  const select = /** @type {HTMLSelectElement} */ (byId("device"));
  select.hidden = run.devices.length < 2;
  const names = run.devices.map((it) => it.name);
  if (select.dataset.names !== String(names))
    fill(select, ...names.map((it) => make("option", "", it)));
  select.dataset.names = String(names);
  select.selectedIndex = device ? run.devices.indexOf(device) : -1;
  select.onchange = () => {
    const { file, device } = run.devices[select.selectedIndex];
    change({ ...NOWHERE, file, device }, true);
  };
}

/**
 * @param {Run} run
 * @param {string[]} advice
 */
function showFindings(run, advice) {
  // Skip the redraw if nothing has changed, because it would remove the keyboard focus.
  const content = JSON.stringify([run.findings, advice, showsAll]);
  if (content === shown) return;
  shown = content;
  const isFirstOfItsKind = (/** @type {Finding} */ it) =>
    run.findings.find((other) => other.kind === it.kind) === it;
  const first =
    run.findings.length > FIRST_FINDINGS ? run.findings.filter(isFirstOfItsKind) : run.findings;
  const findings = showsAll ? run.findings : first.slice(0, FIRST_FINDINGS);
  const toggle = () => {
    showsAll = !showsAll;
    showFindings(run, advice);
    byId("findings").querySelector("li:last-child button")?.closest("button")?.focus();
  };
  refill(
    byId("findings"),
    ...findings.map((it) => make("li", "", finding(run, it))),
    ...advice.map((it) =>
      make("li", "finding advice", make("span", "tag", "advice"), sentence(it)),
    ),
    run.findings.length > FIRST_FINDINGS &&
      make(
        "li",
        "",
        button(
          "more",
          toggle,
          showsAll ? "Show fewer" : `Show all ${run.findings.length} findings`,
        ),
      ),
  );
}

/**
 * @param {Run} run
 * @param {Finding} it
 */
function finding(run, it) {
  const classes = it.fatal ? "finding fatal" : "finding";
  const tag = make("span", "tag", it.kind, it.process !== null && make("small", "", it.process));
  if (it.device === null) return make("div", classes, tag, sentence(it.message));
  const { file, device } = run.devices[it.device];
  const go = async () => {
    const place = await ask("locate", { file, device, finding: run.findings.indexOf(it) });
    if (!place) return;
    const tab = ["oom_fragmented", "oom_pending_frees"].includes(it.kind) ? "segments" : "table";
    const metric = METRICS[it.kind] ?? "requested";
    change({ ...NOWHERE, file, device, at: place.moment, search: place.search, tab, metric }, true);
    byId("history").scrollIntoView({ behavior: "smooth" });
    byId("timeline").focus({ preventScroll: true });
  };
  return button(classes, go, tag, sentence(it.message), make("span", "go", "Show →"));
}
