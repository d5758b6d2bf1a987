// Redraws the page when the view state changes, or when a running job has new data.

import { ask, follow } from "./api.js";
import { showBlock } from "./block.js";
import { forgetColors } from "./canvas.js";
import { showComparison } from "./compare.js";
import { showCures } from "./cures.js";
import { byId } from "./dom.js";
import { useShortFiles } from "./format.js";
import { showHeat } from "./heat.js";
import { showMoment } from "./moment.js";
import { change, view, watch } from "./state.js";
import { showSummary } from "./summary.js";
import { showTimeline } from "./timeline.js";

const POLL_MS = 1000;

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** @type {Run | undefined} */
let run;
/** @type {{ outline: Outline, file: unknown, device: unknown } | undefined} */
let loaded;
/** @type {Device | undefined | null} */
let summarised = null;
let theme = "";

const loadOutline = follow("outline", (outline, { file, device }) => {
  loaded = { outline, file, device };
  useShortFiles(outline);
  render();
});

function applyTheme() {
  const wanted = view.theme || (prefersDark.matches ? "dark" : "light");
  if (wanted === theme) return;
  theme = wanted;
  document.documentElement.style.colorScheme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
  forgetColors();
}

function render() {
  applyTheme();
  if (!run) return;
  const chosen = run.devices.find((it) => it.file === view.file && it.device === view.device);
  const device = chosen ?? (run.lead === null ? undefined : run.devices[run.lead]);
  if (!device || device !== summarised) showSummary(run, device);
  summarised = device;
  if (!device) return;
  // The default device can change while a job runs, but a selected moment or range belongs to one
  // device. So store the device in the view state.
  if (!chosen && (view.at ?? view.from) !== null)
    return change({ file: device.file, device: device.device });

  const key = { file: device.file, device: device.device, version: run.version };
  loadOutline(key);
  if (loaded?.file !== key.file || loaded.device !== key.device) return;
  const scene = { run, device, outline: loaded.outline, key };
  showHeat(scene);
  showCures(scene);
  showTimeline(scene);
  showBlock(scene);
  showMoment(scene, `${theme} ${innerWidth}`);
  showComparison(scene, `${theme} ${innerWidth}`);
}

async function poll() {
  const wasCutOff = !byId("problem").hidden;
  if (!run || (!document.hidden && ((await ask("version")) ?? run.version) !== run.version)) {
    const next = (await ask("run")) ?? run;
    // A rank that starts late takes its place in the list, so the open file may have another number.
    const open = run?.devices.find((it) => it.file === view.file);
    const moved = next?.devices.find((it) => it.path === open?.path);
    run = next;
    if (moved && moved.file !== view.file) change({ file: moved.file });
    else render();
  } else if (wasCutOff && byId("problem").hidden) render();
  setTimeout(poll, POLL_MS);
}

byId("theme").onclick = () => change({ theme: theme === "dark" ? "light" : "dark" });
prefersDark.onchange = render;
let width = 0;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width !== width) requestAnimationFrame(render);
  width = contentRect.width;
}).observe(document.body);
watch(render);
render();
poll();
