// The list of trees.

import { fill, h, state } from "./dom.js";
import { ago, ascending, bytes, count, printable, score } from "./format.js";
import { nameLink, textFilter, watchTrees } from "./overview.js";
import { sortableTable } from "./table.js";

export async function treesView(context) {
  const { address, main } = context, watched = await watchTrees(context, null, draw);
  let rewards = [];
  const columns = [
    { name: "Tree", of: (tree) => tree.name, cell: (tree) => nameLink(tree.name, { tree: tree.id }) },
    { name: "Run", of: (tree) => tree.run, cell: ({ run }) => run != null && h("div.short", nameLink(run, { run })) },
    { name: "Template", of: (tree) => tree.template, text: (name) => h("div.short", { title: printable(name) }, printable(name)) },
    { name: "Runtime", of: (tree) => tree.runtime, text: printable },
    { name: "Nodes", of: (tree) => tree.nodes, text: count, numeric: true },
    { name: "Depth", of: (tree) => tree.depth, text: count, numeric: true },
    { name: "Best reward", of: (tree) => tree.best_reward, text: (reward) => score(reward, rewards), numeric: true },
    { name: "Stored", of: (tree) => tree.bytes, text: bytes, numeric: true },
    { name: "Last active", of: (tree) => tree.updated, text: ago, numeric: true },
  ];
  const table = sortableTable("Trees", columns, { address }), tally = h("output.tally");
  const filter = textFilter(address, "Filter trees", "Name, run or template", draw);
  const list = h("section.list", h("div.row", h("h1", "Trees"), watched.status, tally, filter.element), h("div.card", table.element));
  const empty = state(h("h1", "No trees yet"), h("p", "Make one with ", h("code", "treesearch tree NAME"), " or from Python, and it will appear here."));

  function draw() {
    const { trees } = watched, found = filter.among(trees, (tree) => [tree.name, tree.run, tree.template, tree.runtime]);
    rewards = ascending(trees.map((tree) => tree.best_reward));
    table.show(found);
    fill(tally, found === trees ? count(trees.length) : `${count(found.length)} of ${count(trees.length)}`);
    const content = trees.length ? list : empty;
    if (!content.isConnected) fill(main, content);
  }

  document.title = "Trees · treesearch";
  draw();
}
