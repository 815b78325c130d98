// The list of runs.

import { fill, h, state } from "./dom.js";
import { ago, count, percent } from "./format.js";
import { nameLink, textFilter, watchTrees } from "./overview.js";
import { resultsByRun, summary } from "./results.js";
import { sortableTable } from "./table.js";

const failures = ({ causes }) => causes.map(([cause, number]) => `${count(number)} ${cause}`).join(", ");

const COLUMNS = [
  { name: "Run", of: (run) => run.id, cell: (run) => nameLink(run.id, { run: run.id }) },
  { name: "Solved", of: (run) => run.solved, cell: (run) => `${count(run.solved)} of ${count(run.count)} ${run.noun}s`, numeric: true },
  { name: "Success", of: (run) => run.solved / (run.count || 1), text: percent, numeric: true },
  { name: "Tokens", of: (run) => run.tokens, text: count, numeric: true },
  { name: "Failures", of: (run) => run.count - run.solved, cell: (run) => h("div.wrapping", failures(run)) },
  { name: "Last active", of: (run) => run.updated, text: ago, numeric: true },
];

export async function runsView(context) {
  const { address, main } = context, watched = await watchTrees(context, null, draw);
  const table = sortableTable("Runs", COLUMNS, { address }), filter = textFilter(address, "Filter runs", "Name", draw);
  const list = h("section.list", h("div.row", h("h1", "Runs"), watched.status, filter.element), h("div.card", table.element));
  const empty = state(h("h1", "No runs yet"), h("p", "A run is the trees whose metadata has the same ", h("code", "run"), ". ", h("code", "treesearch search TASKS"), " makes one."));

  function draw() {
    const runs = [...resultsByRun(watched.trees)].map(([id, results]) => ({ id, ...summary(results) }));
    table.show(filter.among(runs, (run) => [run.id]));
    const content = runs.length ? list : empty;
    if (!content.isConnected) fill(main, content);
  }

  document.title = "Runs · treesearch";
  draw();
}
