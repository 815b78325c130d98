// The list of trees.

import { fill, h, notify, sleep, state } from "./dom.js";
import { ago, bytes, count, printable, score } from "./format.js";
import { sortableTable } from "./table.js";

const REFRESH_MS = 3000;

const COLUMNS = [
  { name: "Tree", of: (tree) => tree.name, cell: (tree) => h("a", { href: `#${new URLSearchParams({ tree: tree.id })}` }, printable(tree.name)) },
  { name: "Template", of: (tree) => tree.template, text: printable },
  { name: "Runtime", of: (tree) => tree.runtime, text: printable },
  { name: "Nodes", of: (tree) => tree.spent.nodes + 1, text: count, numeric: true },
  { name: "Depth", of: (tree) => tree.spent.depth, text: count, numeric: true },
  { name: "Best reward", of: (tree) => tree.best_reward, text: score, numeric: true },
  { name: "Stored", of: (tree) => tree.spent.bytes, text: bytes, numeric: true },
  { name: "Last active", of: (tree) => tree.updated, text: ago, numeric: true },
];

export async function treesView({ source, main, signal }) {
  const table = sortableTable("Trees", COLUMNS);
  const list = h("section.trees", h("h1", "Trees"), h("div.card", table.element));
  const empty = state(h("h1", "No trees yet"), h("p", "Make one with ", h("code", "treesearch tree NAME"), " or from Python, and it will appear here."));
  let trees = await source.trees(signal);
  while (!signal.aborted) {
    table.show(trees);
    const content = trees.length ? list : empty;
    if (!content.isConnected) fill(main, content);
    await sleep(REFRESH_MS);
    trees = await source.trees(signal).catch((error) => (signal.aborted || notify(error.message, true), trees));
  }
}
