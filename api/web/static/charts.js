// The charts under the graph. Their clock starts with the tree, and they call each node by its number.

import { h } from "./dom.js";
import { bytes, count, duration, named, plural, ratio } from "./format.js";
import { Chart, byteTicks, timeTicks, wholeTicks } from "./plot.js";
import { poll } from "./poll.js";

const SAMPLE_MS = 2000;
const MAX_SAMPLES = 900;

export function charts({ source, model, signal }) {
  const figures = [bestReward, forkLatency, storage].map((describe) => [new Chart(), describe]), host = source.live && !source.limited && new Chart();
  const picking = { onpick: ([, , node], event) => model.pick(node, event), isMarked: ([, , node]) => node === model.selected };
  const update = () => element.open && figures.forEach(([chart, describe]) => chart.show({ ...describe(model), ...picking }));
  const grid = h("div.figures", figures.map(([chart]) => chart.element), host?.element);
  const element = h("details.charts", { open: true, ontoggle: update }, h("summary", "Charts"), grid);
  model.on("facts selection", update);
  if (host) watchHost(source, host, signal);
  return element;
}

const nodeAxis = ({ nodes }) => ({ range: [0, nodes.at(-1).number], text: count, ticks: wholeTicks, name: "node" });

function bestReward(model) {
  const points = [], text = (reward) => model.text("reward", reward);
  for (const node of model.shown) {
    if (node.facts.reward !== null && !(node.facts.reward <= points.at(-1)?.[1])) points.push([model.elapsed(node), node.facts.reward, node]);
  }
  const [time, best, first] = points.at(-1) ?? [];
  return {
    title: "Best reward",
    headline: text(best),
    remark: first && `first at ${named(first)}, after ${duration(time)}`,
    note: "The highest reward among the nodes made by each time.",
    empty: "No rewards yet",
    x: { range: [0, model.elapsed(model.nodes.at(-1))], text: (time) => (time ? duration(time) : "0"), ticks: timeTicks },
    y: { text: String },
    lines: [{ points, kind: "best", steps: true, dots: true, to: model.elapsed(model.shown.at(-1)) }],
    describe: ([time, reward, node]) => `${text(reward)} at ${named(node)}, after ${duration(time)}`,
  };
}

function forkLatency(model) {
  const points = model.shown.filter(({ facts }) => facts.latency && !facts.hot).map((node) => [node.number, node.facts.latency, node]);
  const [median, slow] = [0.5, 0.95].map((share) => d3.quantile(points, share, (point) => point[1]));
  return {
    title: "Fork latency",
    headline: points.length ? `${duration(median)} median` : "–",
    remark: points.length > 0 && `95% within ${duration(slow)}`,
    note: "Restores from a snapshot. Steps that found a VM waiting are left out.",
    empty: "No restores yet",
    x: nodeAxis(model),
    y: { zero: true, text: duration },
    lines: [{ points, kind: "accent" }],
    describe: ([, latency, node]) => `${duration(latency)} at ${named(node)}`,
  };
}

/** A node that ran nothing would need no snapshot of either kind. */
function storage(model) {
  let total = 0;
  const made = model.shown.filter(({ facts }) => facts.stored), deltas = made.map((node) => [node.number, (total += node.facts.stored), node]);
  const full = model.fullSnapshot ? made.map((node, at) => [node.number, (at + 1) * model.fullSnapshot, node]) : [];
  const saving = full.at(-1)?.[1] / total;
  return {
    title: "Storage",
    headline: !saving ? "–" : saving >= 1 ? `${ratio(saving)}× smaller` : `${ratio(1 / saving)}× larger`,
    note: `Bytes written for every node made, against a copy for each of the ${bytes(model.fullSnapshot)} of memory that the root has in use. Neither is compressed or pruned, and the copies count no disk.`,
    empty: "Nothing stored yet",
    x: nodeAxis(model),
    y: { zero: true, text: bytes, ticks: byteTicks },
    lines: [{ points: full, kind: "baseline", name: "full" }, { points: deltas, kind: "good", name: "deltas" }],
    describe: ([, size, node]) => `${bytes(size)} by ${named(node)}`,
  };
}

/** The server keeps no history of this, so it starts when the page opens. */
function watchHost(source, chart, signal) {
  const samples = [], before = (time) => (time > -500 ? "now" : `${duration(Math.round(-time / 1000) * 1000)} ago`);

  function draw(status) {
    const now = Date.now(), vms = ({ running_vms, hot_vms }) => running_vms + hot_vms;
    if (status) samples.push([now, status]);
    samples.splice(0, samples.length - MAX_SAMPLES);
    chart.show({
      title: "Live VMs",
      headline: status ? `${count(vms(status))} · ${bytes(status.memory_bytes)}` : "–",
      remark: "on the whole server",
      note: "The VMs that run or are kept hot, and the memory that they hold.",
      empty: "No answer yet",
      x: { range: [Math.min((samples[0]?.[0] ?? now) - now, -SAMPLE_MS), 0], text: before, ticks: timeTicks },
      y: { zero: true, text: count, ticks: wholeTicks },
      lines: [{ points: samples.map(([time, sample]) => [time - now, vms(sample), sample]), kind: "accent", steps: true }],
      describe: ([time, , sample]) => `${plural(sample.running_vms, "VM")} running and ${count(sample.hot_vms)} hot, with ${bytes(sample.memory_bytes)}, ${before(time)}`,
    });
  }

  draw(null);
  poll((signal) => source.status(signal).then(draw, () => draw(null)), SAMPLE_MS, signal).now();
}
