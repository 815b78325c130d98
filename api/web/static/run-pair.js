// Two runs side by side, task by task.

import { linkTo } from "./address.js";
import { badge, ends, fill, h, refill } from "./dom.js";
import { ascending, byName, count, percent, plural, printable, score } from "./format.js";
import { nameLink, textFilter, totals, watchTrees } from "./overview.js";
import { isSolved, outcome, outcomeBadge, resultsByRun, signTest, summary } from "./results.js";
import { kindFilter, noSuchRun, otherRun } from "./run.js";
import { runCharts } from "./run-charts.js";
import { sortableTable } from "./table.js";

function kindOf({ sides: [a, b] }) {
  if (!(a && b)) return `not in ${a ? "B" : "A"}`;
  return isSolved(a) === isSolved(b) ? `solved by ${isSolved(a) ? "both" : "neither"}` : `solved only by ${isSolved(a) ? "A" : "B"}`;
}

const side = (letter) => badge(letter, `side ${letter}`);

export async function runPairView(context) {
  const { address, main } = context, names = [address.get("run") ?? "", address.get("against")];
  let draw = () => {}, rewards = [];
  const watched = await Promise.all(names.map((name) => watchTrees(context, name, () => draw())));
  const columnsOf = (letter, at) => {
    const of = (read) => (row) => row.sides[at] && read(row.sides[at]);
    const linked = (result) => (result.name ? h("a", { href: linkTo({ tree: result.id }) }, outcomeBadge(outcome(result))) : outcomeBadge(outcome(result)));
    return [
      { name: `Outcome of ${letter}`, of: of(outcome), cell: (row) => of(linked)(row) ?? "–" },
      { name: `Reward of ${letter}`, of: of((result) => result.best_reward), text: (reward) => score(reward, rewards), numeric: true },
      { name: `Tokens of ${letter}`, of: of((result) => result.tokens), text: count, numeric: true },
    ];
  };
  const columns = [{ name: "Task", of: (row) => row.id, text: (task) => ends(printable(task)) }, ...["A", "B"].flatMap(columnsOf)];
  const table = sortableTable("Tasks", columns, { address }), cards = h("dl.totals"), charts = runCharts(), note = h("p.note");
  const filter = textFilter(address, "Filter tasks", "Task or cause", () => draw()), kinds = kindFilter(address, "Outcomes", () => draw());
  const title = h("h1.pair", names.map((run, at) => [side("AB"[at]), nameLink(run, { run })]));
  const others = h("span"), head = h("div.row", title, watched[0].status, others), missing = names.map(noSuchRun);
  const page = h("section.list", head, cards, note, charts.element, h("div.row", kinds.element, filter.element), h("div.card", table.element));

  draw = () => {
    const all = names.map((name, at) => resultsByRun(watched[at].trees).get(name) ?? []);
    const content = missing.find((_, at) => !all[at].length) ?? page;
    if (!content.isConnected) fill(main, content);
    refill(others, otherRun(names[0], watched[0].runs, names[1]));
    const latest = all.map((results) => d3.rollup(results, (trees) => trees[0], (result) => result.task));
    const rows = d3.sort(new Set(latest.flatMap((results) => [...results.keys()])), byName).map((id) => ({ id, sides: latest.map((results) => results.get(id)) }));
    const shared = [0, 1].map((at) => rows.filter(({ sides }) => sides.every(Boolean)).map(({ sides }) => sides[at]));
    const [onlyA, onlyB] = ["A", "B"].map((letter) => d3.sum(rows, (row) => kindOf(row) === `solved only by ${letter}`));
    const card = ({ solved, count: tasks, tokens }, at) => [`Solved by ${"AB"[at]}`, percent(solved / (tasks || 1)), `${count(solved)} of ${count(tasks)}, with ${plural(tokens, "token")}`];
    const chance = ["Sign test", `p = ${Number(signTest(onlyA, onlyB).toPrecision(2))}`, `only A solves ${count(onlyA)}, only B ${count(onlyB)}`];
    const repeated = all.some((results, at) => results.length > latest[at].size);
    refill(cards, totals([...shared.map(summary).map(card), chance]));
    fill(note, `The totals cover the ${plural(shared[0].length, "task")} that both runs have.`, repeated && " Of a task's several trees, they count the one that was last active.");
    charts.update([0, 1].map((at) => ["AB"[at], repeated ? all[at] : shared[at]]));
    rewards = ascending(rows.flatMap(({ sides }) => sides.map((result) => result?.best_reward)));
    const look = (kind, text) => badge(text, kind.startsWith("solved only") ? `side ${kind.at(-1)}` : kind);
    table.show(filter.among(kinds.among(rows, kindOf, look), ({ id, sides }) => [id, ...sides.filter(Boolean).map(outcome)]));
  };

  document.title = `${names.map(printable).join(" and ")} · treesearch`;
  draw();
}
