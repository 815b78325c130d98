// Two nodes side by side: where their paths part, what each said and did, their scores and their files.

import { METRICS } from "./colours.js";
import { conversation } from "./conversation.js";
import { changes } from "./diff.js";
import { badge, button, ends, fill, h, refill, select, state } from "./dom.js";
import { ascending, count, marks, named, plural, printable, score, title } from "./format.js";
import { pathTo } from "./model.js";
import { changeDetector, load, restartable } from "./waiting.js";

const MAX_OFFERED = 12;

/** Its best siblings, then its parent and the best node. */
function offered(model, node) {
  const siblings = d3.sort(node.parent?.children ?? [], ({ facts }) => -(facts.reward ?? -Infinity)).slice(0, MAX_OFFERED);
  const kinds = new Map([...siblings.map((each) => [each, "sibling"]), [node.parent, "parent"], [model.best, siblings.includes(model.best) ? "sibling" : "best"]]);
  return [...kinds].filter(([other]) => other && other !== node && model.exists(other));
}

const rewardOf = (model, { facts }) => (facts.reward === null ? "" : model.text("reward", facts.reward));

/** In the panel, while the second node is being chosen. */
export function compareChooser({ model }, node, signal) {
  const element = h("div.chooser", { role: "group", "aria-label": "Compare with" });
  const choice = ([other, kind]) => button([h("small", `${kind}, ${named(other)}`), h("code", ends(title(other))), h("b", rewardOf(model, other))], () => model.compare(other));
  const update = () => {
    element.hidden = !model.choosing;
    if (model.choosing) refill(element, h("p.note", "Click another node in the graph, the table or a chart, or choose one of these."), offered(model, node).map(choice));
  };
  model.on("comparison facts", update, signal);
  update();
  return element;
}

export function comparison(context) {
  const { model, signal } = context, element = h("section.comparison", { "aria-label": "Comparison" });
  const restart = restartable(signal);
  model.on("comparison", () => {
    const untilNext = restart();
    element.hidden = !model.other;
    fill(element, model.other && parts(context, [model.selected, model.other], untilNext));
  });
  element.hidden = true;
  return element;
}

function parts(context, pair, signal) {
  const { source, model } = context, [a, b] = pair, paths = pair.map(pathTo), fork = paths[0].findLast((node, depth) => node === paths[1][depth]);
  const side = (at) => badge("AB"[at], `side ${"AB"[at]}`), scores = h("div.card"), files = h("div");
  const options = new Map([[b, "chosen"], ...offered(model, a)]).entries().map(([node, kind]) => [node.id, `B: ${kind}, ${named(node)} ${rewardOf(model, node)}`]);
  const controls = [
    select("Other node", options, b.id, (id) => model.compare(model.byId.get(id))),
    button("Swap", () => (model.select(b), model.compare(a))),
    button("Close", () => model.compare(null)),
  ];

  const steps = pair.map((node, at) => {
    const body = h("div"), below = node.depth - fork.depth;
    load(body, signal, "Loading…", async (signal) => (below ? conversation(context, node, signal, fork) : state("The other goes on from this node.")));
    return h("div.side", h("h2", side(at), ends(`${named(node)}: ${title(node)}`)), body);
  });
  const changed = changeDetector();
  model.on("facts", showScores, signal);
  showScores();

  function showScores() {
    if (!changed(...pair.flatMap(({ latest, facts }) => [latest, facts.advantage, facts.reward]))) return;
    load(scores, signal, null, async (signal) => scoreTable(model, pair, (await Promise.all(pair.map((node) => source.path(node.id, 1, signal)))).flat(), side));
  }

  if (source.live) load(files, signal, "Comparing the two machines…", async (signal) => changes(await source.diff(b.id, a.id, signal), ["A", "B"]));
  const after = pair.map((node, at) => `${"AB"[at]} is ${plural(node.depth - fork.depth, "step")} below it`).join(", and ");
  const where = button(`${named(fork)}: ${title(fork).slice(0, 60)}`, () => model.select(fork), { class: "link" });
  return [
    h("div.row", h("h1", "Two nodes"), controls),
    h("p.fork", "Their paths part after ", where, `, at depth ${count(fork.depth)}. ${after}.`),
    scores,
    h("div.sides", steps),
    source.live && [h("h2", "Files"), files],
  ];
}

function scoreTable(model, pair, records, side) {
  const row = (name, cells) => h("tr", h("th", { scope: "row" }, name), cells.map((cell) => h("td", cell)));
  const metrics = ["reward", "advantage", "value", "visits"].map((metric) => row(METRICS[metric].name, pair.map(({ facts }) => model.text(metric, facts[metric]))));
  const known = records.map((record, at) => (pair[at].facts.later?.has("scores") ? {} : record.scores));
  const others = [...new Set(known.flatMap(Object.keys))].filter((name) => name !== "reward").map((name) => {
    const values = known.map((scores) => (Object.hasOwn(scores, name) ? scores[name] : null));
    return row(`“${printable(name)}”`, values.map((value) => score(value, ascending(values))));
  });
  const head = h("tr", h("td"), pair.map((node, at) => h("th", { scope: "col" }, side(at), " ", named(node))));
  return h("table.pair", { "aria-label": "Scores" }, h("thead", head), h("tbody", metrics, others, row("State", pair.map(({ facts }) => marks(facts).join(", ") || "–"))));
}
