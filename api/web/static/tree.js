// The view of one tree, put together from its parts.

import { exportButton } from "./actions.js";
import { charts } from "./charts.js";
import { METRICS, legend } from "./colours.js";
import { comparison } from "./compare.js";
import { ends, fill, h, notify, select, switcher } from "./dom.js";
import { filters } from "./filters.js";
import { bytes, count, marks, plural, printable, title } from "./format.js";
import { Graph } from "./graph.js";
import { Model } from "./model.js";
import { nodePanel } from "./node.js";
import { nameLink } from "./overview.js";
import { poll } from "./poll.js";
import { historyOf, replaySlider } from "./replay.js";
import { sortableTable } from "./table.js";
import { pointerReleased } from "./waiting.js";

const REFRESH_MS = 500;

export async function treeView({ source, address, main, heading, signal }) {
  const outline = await source.outline(address.get("tree"), null, signal);
  signal.throwIfAborted();
  const model = new Model();
  model.absorb(outline);
  const scored = ["reward", "value"].find((name) => outline.columns[name].some((value) => value !== null));
  model.metric = Object.hasOwn(METRICS, address.get("colour")) ? address.get("colour") : (scored ?? "reward");
  const context = { source, model, address, signal, loadHistory: historyOf(source, model, signal) };
  const gone = h("p.banner", { role: "alert", hidden: true }, "This tree has been deleted. What is shown is how it last was.");
  const live = source.live && follow(context, () => (gone.hidden = false));
  context.sync = live?.now;
  const graph = new Graph(model, signal), table = nodeTable(context), key = legend(model, signal);

  function showView(name) {
    address.keep({ view: name === "Table" && name });
    graph.element.hidden = key.hidden = name === "Table";
    table.element.hidden = name !== "Table";
    table.update(true);
  }

  const firstView = address.get("view") === "Table" ? "Table" : "Graph";
  const colour = select("Colour by", Object.entries(METRICS).map(([id, { name }]) => [id, `Colour: ${name}`]), model.metric, (metric) => {
    address.keep({ colour: (model.metric = metric) });
    model.tell("facts");
  });
  const toolbar = h("div.toolbar", switcher("View", ["Graph", "Table"], firstView, showView), filters(context), colour);
  const stage = h("section.stage", gone, toolbar, graph.element, table.element, key, replaySlider(context), charts(context));
  const whole = h("div.tree", stage, nodePanel(context)), { run } = model.tree.metadata;
  fill(main, whole, comparison(context));
  const runLink = source.live && !source.limited && typeof run === "string" && h("span.run", "in the run ", nameLink(run, { run }));
  fill(heading, h("h1", ends(printable(model.tree.name))), live?.element, summary(model), runLink, source.live && exportButton(context));
  document.title = `${printable(model.tree.name)} · treesearch`;

  const [chosen, other] = ["node", "with"].map((field) => {
    if (address.has(field) && !model.byId.has(address.get(field))) notify(`This tree has no node ${address.get(field)}.`, true);
    return model.byId.get(address.get(field));
  });
  model.on("comparison", () => (whole.hidden = Boolean(model.other)));
  model.tell("shape", "facts");
  model.select(chosen ?? model.best ?? model.root);
  if (other) model.compare(other);
  showView(firstView);
  model.on("selection comparison", () => address.keep({ node: model.selected?.id, with: model.other?.id }));
}

function follow({ source, model, signal, loadHistory }, onDeleted) {
  async function fetchChanges(signal) {
    const changes = await source.outline(model.tree.id, model.cursor, signal);
    if (changes.cursor === model.cursor && changes.tree.updated === model.tree.updated) return;
    await pointerReleased();
    if (model.replaying) await loadHistory(changes.cursor); // Or the past would show a change that it cannot undo.
    model.absorb(changes);
  }

  return poll(fetchChanges, REFRESH_MS, signal, () => {
    model.deleted = true;
    model.tell("facts");
    onDeleted();
  });
}

/** Only the server knows what a tree stores, since a pruned node's bytes stay while a descendant needs them. */
function summary(model) {
  const element = h("span.summary");
  model.on("facts", () => {
    const size = model.replaying ? `${bytes(d3.sum(model.shown, ({ facts }) => facts.stored))} written` : `${bytes(model.tree.spent.bytes)} stored`;
    const best = model.best && `best reward ${model.text("reward", model.best.facts.reward)}`;
    const parts = [plural(model.shown.length, "node"), `depth ${count(d3.max(model.shown, (node) => node.depth))}`, best, size];
    fill(element, parts.filter(Boolean).join(" · "));
  });
  return element;
}

function nodeTable({ model, address }) {
  const columns = [
    { name: "Action", of: title, cell: (node) => h("button.link.code", { type: "button" }, ends(title(node))) },
    { name: "Node", of: (node) => node.number, text: count, numeric: true },
    { name: "Depth", of: (node) => node.depth, text: count, numeric: true },
    ...Object.entries(METRICS).map(([id, { name }]) => ({ name, of: (node) => node.facts[id], text: (value) => model.text(id, value), numeric: true })),
    { name: "State", of: (node) => marks(node.facts).join(", "), text: String },
  ];
  const options = { address, isCurrent: (node) => node === model.selected, onpick: (node, event) => model.pick(node, event) };
  const { element, show } = sortableTable("Nodes", columns, options);
  const update = (turnToSelected) => element.hidden || show(model.shown.filter((node) => node.matched), turnToSelected);
  element.hidden = true;
  model.on("facts", () => update(false));
  model.on("selection", () => update(true));
  return { element, update };
}
