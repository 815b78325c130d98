// The charts under the graph.

import { fill, h, sleep } from "./dom.js";
import { bytes, count, duration, score } from "./format.js";
import { plot } from "./plot.js";

const SAMPLE_MS = 2000;
const MOST_SAMPLES = 900;

export function charts({ source, model, signal }) {
  const figures = [bestReward, forkLatency, storage].map((draw) => [h("figure"), draw]), host = source.live && h("figure");
  const update = () => element.open && figures.forEach(([figure, draw]) => fill(figure, draw(model)));
  const grid = h("div.figures", figures.map(([figure]) => figure), host);
  const element = h("details.charts", { open: true, ontoggle: update }, h("summary", "Charts"), grid);
  model.on("facts", update);
  if (host) watchHost(source, host, signal);
  return element;
}

const caption = (name, headline, note) => h("figcaption", { title: note }, h("span", name), h("b", headline));
const elapsed = ({ nodes }, node) => (node.latest.created - nodes[0].latest.created) * 1000;
const timeAxis = (model) => ({ x: [0, elapsed(model, model.nodes.at(-1))], xText: duration });
const nodeAxis = ({ nodes }) => ({ x: [1, nodes.length - 1], xText: (index) => `node ${count(index)}` });

function bestReward(model) {
  const points = [];
  for (const node of model.shown) {
    if (node.facts.reward !== null && !(node.facts.reward <= points.at(-1)?.[1])) points.push([elapsed(model, node), node.facts.reward]);
  }
  const best = points.at(-1)?.[1];
  if (points.length) points.push([elapsed(model, model.shown.at(-1)), best]);
  return [
    caption("Best reward", score(best), "The highest reward among the nodes made by each time."),
    plot({ ...timeAxis(model), yText: score, empty: "No rewards yet", lines: [{ points, kind: "best", steps: true }] }),
  ];
}

function forkLatency(model) {
  const points = model.shown.filter((node) => node.facts.latency && !node.facts.hot).map((node) => [node.index, node.facts.latency]);
  const [median, slow] = [0.5, 0.95].map((share) => d3.quantile(points, share, (point) => point[1]));
  return [
    caption("Fork latency", points.length ? `${duration(median)} median` : "–", `Restores from a snapshot, queueing included; steps that found a VM waiting are left out. 95% took at most ${duration(slow)}.`),
    plot({ ...nodeAxis(model), zero: true, yText: duration, empty: "No forks yet", lines: [{ points, kind: "accent" }] }),
  ];
}

function storage(model) {
  let total = 0;
  const made = model.shown.slice(1), stored = made.map((node) => [node.index, (total += node.facts.stored)]);
  const full = model.fullSnapshot ? made.map((node) => [node.index, node.index * model.fullSnapshot]) : [];
  const note = `Bytes stored by every node made, against a copy for each of the ${bytes(model.fullSnapshot)} of memory that the root has in use. Neither is compressed or pruned, and the copies count no disk.`;
  const lines = [{ points: full, kind: "baseline", name: "full snapshots" }, { points: stored, kind: "good", name: "deltas" }];
  return [
    caption("Storage", total && full.length ? `${score(full.at(-1)[1] / total)}× smaller` : "–", note),
    plot({ ...nodeAxis(model), zero: true, yText: bytes, empty: "Nothing stored yet", lines }),
  ];
}

/** The server keeps no history of this, so it starts when the page opens. */
async function watchHost(source, figure, signal) {
  const samples = [];
  for (; !signal.aborted; await sleep(SAMPLE_MS)) {
    const status = document.hidden ? null : await source.status(signal).catch(() => null);
    if (!status) continue;
    const now = Date.now(), vms = status.running_vms + status.hot_vms;
    samples.push({ time: now, vms, memory: status.memory_bytes });
    if (samples.length > MOST_SAMPLES) samples.shift();
    const series = (name) => samples.map((sample) => [sample.time - now, sample[name]]);
    const axis = { x: [Math.min(samples[0].time - now, -SAMPLE_MS), 0], xText: (time) => (time ? `${duration(Math.round(-time / 1000) * 1000)} ago` : "now"), zero: true };
    fill(
      figure,
      caption("Live VMs", `${count(vms)} · ${bytes(status.memory_bytes)}`, `On the whole server: ${status.running_vms} running and ${status.hot_vms} kept hot, and the memory that they hold.`),
      h(
        "div.pair",
        plot({ ...axis, bare: true, yText: count, lines: [{ points: series("vms"), kind: "accent", steps: true }] }),
        plot({ ...axis, yText: bytes, lines: [{ points: series("memory"), kind: "good" }] }),
      ),
    );
  }
}
