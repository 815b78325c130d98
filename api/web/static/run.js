// One run: its totals, its charts and its tasks.

import { linkTo } from "./address.js";
import { button, ends, fill, h, refill, select, state } from "./dom.js";
import { ago, ascending, byName, count, percent, plural, printable, score } from "./format.js";
import { nameLink, textFilter, totals, watchTrees } from "./overview.js";
import { outcome, outcomeBadge, resultsByRun, summary } from "./results.js";
import { runCharts } from "./run-charts.js";
import { sortableTable } from "./table.js";

/** A task that never got a tree has no name of one. */
const taskLink = (result) => (result.name ? nameLink(result.task, { tree: result.id }) : ends(printable(result.task)));

export const noSuchRun = (run) => state(h("h1", "No such run"), h("p", `No tree has the run “${printable(run)}”. Its tasks will appear here if one is made.`));

export function otherRun(run, names, chosen) {
  const options = [["", chosen ? "No other run" : "Compare with…"], ...names.filter((name) => name !== run).map((name) => [name, printable(name)])];
  return options.length > 1 && select("Compare with", options, chosen ?? "", (against) => (location.hash = linkTo({ run, against: against || null })));
}

/** Buttons that count each kind of row, and show only that kind while pressed. */
export function kindFilter(address, label, onChange) {
  const element = h("div.kinds-of-row", { role: "group", "aria-label": label });

  function among(rows, kindOf, look = outcomeBadge) {
    const chosen = address.get("only"), kinds = d3.rollup(rows, (group) => group.length, kindOf);
    if (chosen && !kinds.has(chosen)) kinds.set(chosen, 0);
    const toggle = (kind) => () => (address.keep({ only: kind === address.get("only") ? null : kind }), onChange());
    const choice = ([kind, number]) => button(look(kind, `${count(number)} ${kind}`), toggle(kind), { "aria-pressed": String(kind === chosen) });
    refill(element, d3.sort(kinds, ([kind, number]) => (kind === "solved" ? -Infinity : -number)).map(choice));
    return chosen ? rows.filter((row) => kindOf(row) === chosen) : rows;
  }

  return { element, among };
}

export async function runView(context) {
  const { address, main } = context, run = address.get("run"), watched = await watchTrees(context, run, draw);
  let rewards = [];
  const columns = [
    { name: "Task", of: (result) => result.task, cell: taskLink },
    { name: "Outcome", of: outcome, text: outcomeBadge },
    { name: "Best reward", of: (result) => result.best_reward, text: (reward) => score(reward, rewards), numeric: true },
    { name: "Tokens", of: (result) => result.tokens, text: count, numeric: true },
    { name: "Nodes", of: (result) => result.nodes, text: count, numeric: true },
    { name: "Version", of: (result) => result.version, cell: ({ version, mode }) => printable([version ?? "–", mode ?? ""].join(" ")), numeric: true },
    { name: "Why", of: (result) => result.detail, text: (detail) => h("div.short.wide", { title: printable(detail) }, printable(detail)) },
  ];
  const table = sortableTable("Tasks", columns, { address }), cards = h("dl.totals"), charts = runCharts(), others = h("span");
  const filter = textFilter(address, "Filter tasks", "Task, version or cause", draw), outcomes = kindFilter(address, "Outcomes", draw);
  const head = h("div.row", h("h1", ends(printable(run))), watched.status, others);
  const page = h("section.list", head, cards, charts.element, h("div.row", outcomes.element, filter.element), h("div.card", table.element));
  const empty = noSuchRun(run);

  function draw() {
    const results = (resultsByRun(watched.trees).get(run) ?? []).sort((a, b) => byName(a.task, b.task) || a.created - b.created), all = summary(results);
    const content = results.length ? page : empty;
    if (!content.isConnected) fill(main, content);
    rewards = ascending(results.map((result) => result.best_reward));
    const solved = ["Solved", percent(all.solved / (all.count || 1)), `${count(all.solved)} of ${plural(all.count, all.noun)}`];
    const tokens = ["Tokens", count(all.tokens), all.solved > 0 && `${count(Math.round(all.tokens / all.solved))} for each one solved`];
    refill(cards, totals([solved, tokens, ["Nodes", count(d3.sum(results, (result) => result.nodes))], ["Last active", ago(all.updated)]]));
    refill(others, otherRun(run, watched.runs));
    charts.update([["", results]]);
    table.show(filter.among(outcomes.among(results, outcome), (result) => [result.task, outcome(result), result.detail, result.version, result.mode]));
  }

  document.title = `${printable(run)} · treesearch`;
  draw();
}
