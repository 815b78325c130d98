// The view of one tree, put together from its parts.

import { exportButton } from "./actions.js";
import { charts } from "./charts.js";
import { METRICS, legend } from "./colours.js";
import { button, fill, h, notify, select, switcher } from "./dom.js";
import { filters } from "./filters.js";
import { bytes, count, marks, plural, printable, score, title } from "./format.js";
import { Graph } from "./graph.js";
import { follow } from "./live.js";
import { Model } from "./model.js";
import { nodePanel } from "./node.js";
import { replaySlider } from "./replay.js";
import { sortableTable } from "./table.js";

export async function treeView({ source, address, main, heading, signal }) {
  const outline = await source.outline(address.get("tree"), null, signal);
  if (signal.aborted) return;
  const model = new Model();
  model.absorb(outline);
  model.metric = ["reward", "value"].find((name) => outline.columns[name].some((value) => value !== null)) ?? "reward";
  const live = follow(source, model, signal);
  const context = { source, model, signal, sync: live.sync };
  const graph = new Graph(model, signal), table = nodeTable(model), key = legend(model, signal);

  const view = switcher("View", ["Graph", "Table"], "Graph", (name) => {
    graph.element.hidden = key.hidden = name !== "Graph";
    table.element.hidden = name !== "Table";
    table.update();
  });
  const colour = select("Colour by", Object.fromEntries(Object.entries(METRICS).map(([id, { name }]) => [id, `Colour: ${name}`])), (metric) => {
    model.metric = metric;
    model.tell("facts");
  });
  colour.value = model.metric;

  const stage = h("section.stage", h("div.toolbar", view, filters(context), colour), graph.element, table.element, key, replaySlider(context), charts(context));
  fill(main, h("div.tree", stage, nodePanel(context)));
  fill(heading, h("h1", printable(model.tree.name)), source.live && live.element, summary(model), source.live && exportButton(context));
  document.title = `${printable(model.tree.name)} · treesearch`;

  const named = model.byId.get(address.get("node"));
  if (address.has("node") && !named) notify(`This tree has no node ${address.get("node")}.`, true);
  model.tell("shape", "facts");
  graph.fit();
  model.select(named ?? model.best ?? model.byId.get(model.tree.root));
  model.on("selection", () => signal.aborted || history.replaceState(null, "", linkTo(model)));
}

const linkTo = ({ tree, selected }) => `#${new URLSearchParams({ tree: tree.id, ...(selected && { node: selected.id }) })}`;

function summary(model) {
  const element = h("span.summary");
  model.on("facts", () => {
    const stored = d3.sum(model.shown, ({ facts }) => (facts.state === "ready" ? facts.stored : 0));
    const best = model.best && `best reward ${score(model.best.facts.reward)}`;
    const parts = [plural(model.shown.length, "node"), `depth ${count(d3.max(model.shown, (node) => node.depth))}`, best, `${bytes(stored)} stored`];
    fill(element, parts.filter(Boolean).join(" · "));
  });
  return element;
}

function nodeTable(model) {
  const columns = [
    { name: "Action", of: (node) => node.label, cell: (node) => button(title(node), () => model.select(node), { class: "link code" }) },
    { name: "Depth", of: (node) => node.depth, text: count, numeric: true },
    ...Object.entries(METRICS).map(([id, { name, text }]) => ({ name, of: (node) => node.facts[id], text, numeric: true })),
    { name: "State", of: (node) => marks(node.facts).join(", "), text: String },
  ];
  const { element, show } = sortableTable("Nodes", columns, (node) => node === model.selected);
  const update = () => element.hidden || show(model.shown.filter((node) => node.matched));
  element.hidden = true;
  model.on("facts selection", update);
  return { element, update };
}
