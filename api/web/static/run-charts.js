// Success against tokens and against the policy's version, for one run or two.

import { linkTo } from "./address.js";
import { h } from "./dom.js";
import { compact, count, percent, plural, printable } from "./format.js";
import { Chart, wholeTicks } from "./plot.js";
import { isSolved } from "./results.js";

const KINDS = ["accent", "best", "good", "link"];
const SHARE = { y: { range: [0, 1], text: percent } };
const TOKENS = { text: compact, ticks: wholeTicks, name: "tokens" };

/** `update` takes pairs of a name and its results. The name is empty if there is one run. */
export function runCharts() {
  const charts = [new Chart(), new Chart(), new Chart()];

  function update(runs) {
    const series = runs.flatMap(([name, results]) => byVersion(name, results));
    [solvedWithin(runs), againstVersions(series), againstAllTokens(series)].forEach((spec, at) => charts[at].show(spec));
    charts[2].element.hidden = !series.length;
  }

  return { element: h("div.card.figures.large", charts.map((chart) => chart.element)), update };
}

function solvedWithin(runs) {
  const most = d3.max(runs, ([, results]) => d3.max(results, (result) => result.tokens)) || 1;
  const lines = runs.map(([name, results], at) => {
    const solved = d3.sort(results.filter(isSolved), (result) => result.tokens);
    return { name, kind: KINDS[at], steps: true, from: [0, 0], to: most, points: solved.map((result, rank) => [result.tokens, (rank + 1) / results.length, result]) };
  });
  return {
    title: "Success against tokens",
    note: "The share of tasks that were solved, counting only those that took at most this many tokens.",
    empty: "Nothing is solved yet",
    ...SHARE,
    x: { ...TOKENS, range: [0, most], name: "tokens for a task" },
    lines,
    describe: ([tokens, share, result]) => `${percent(share)} within ${plural(tokens, "token")}, with ${printable(result.task)}`,
    onpick: ([, , result]) => (location.hash = linkTo({ tree: result.id })),
  };
}

/** A series for each `mode`, such as training and evaluation. Versions that are no numbers go in the order of their first trees. */
function byVersion(name, results) {
  const versioned = d3.sort(results.filter((result) => result.version != null), (result) => result.created);
  let groups = d3.groups(versioned, (result) => result.version), spent = 0;
  const numbered = groups.every(([version]) => typeof version === "number");
  if (numbered) groups = d3.sort(groups, ([version]) => version);
  const stages = groups.map(([version, trees], at) => ({ version, trees, x: numbered ? version : at, spent: (spent += d3.sum(trees, (tree) => tree.tokens)) }));
  return [...new Set(versioned.map((result) => result.mode))].map((mode) => ({
    name: printable([name, mode].filter((part) => part != null && part !== "").join(" ")),
    numbered,
    stages: stages.map((stage) => ({ ...stage, trees: stage.trees.filter((tree) => tree.mode === mode) })).filter((stage) => stage.trees.length),
  }));
}

/** An episode is a path with a reward at its end. */
function success({ trees }) {
  const [episodes, successes, solved] = [(tree) => tree.episodes, (tree) => tree.successes, isSolved].map((of) => d3.sum(trees, of));
  const told = `${count(successes)} of ${plural(episodes, "episode")}, and ${count(solved)} of ${plural(trees.length, "tree")}`;
  return { share: episodes ? successes / episodes : null, told };
}

function linesOver(series, place) {
  const points = (stages) => stages.map((stage) => [place(stage), success(stage).share, stage]).filter(([, share]) => share !== null);
  const lines = series.map(({ name, stages }, at) => ({ name, kind: KINDS[at % KINDS.length], dots: true, points: points(stages) }));
  const describe = ([, share, stage]) => `version ${printable(String(stage.version))}: ${percent(share)}, ${success(stage).told}`;
  return { ...SHARE, lines, describe, empty: "No episode has a policy version" };
}

function againstVersions(series) {
  const named = new Map(series.flatMap(({ stages }) => stages.map((stage) => [stage.x, printable(String(stage.version)).slice(-12)])));
  const text = series.every((each) => each.numbered) ? count : series.length > 1 ? (at) => `#${at + 1}` : (at) => named.get(at) ?? "";
  const note = "The share of each version's episodes that reached the goal.";
  return { title: "Success against the policy's version", note, x: { text, ticks: wholeTicks, name: "version" }, ...linesOver(series, (stage) => stage.x) };
}

function againstAllTokens(series) {
  const note = "The same, against all the tokens that the run had taken by the end of that version.";
  return { title: "Success against the run's tokens", note, x: { ...TOKENS, name: "tokens so far" }, ...linesOver(series, (stage) => stage.spent) };
}
