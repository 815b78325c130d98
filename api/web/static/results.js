// The results of a run's tasks, as `treesearch runs` counts them.

import { badge } from "./dom.js";
import { printable } from "./format.js";

export const isSolved = (result) => result.cause === null;
export const outcome = (result) => (isSolved(result) ? "solved" : printable(result.cause));
export const outcomeBadge = (name, text = name) => badge(text, name === "solved" ? "ready" : name === "unfinished" ? "starting" : "failed");

/** By run: a result for each tree, and one for each task that never got a tree. */
export function resultsByRun(trees) {
  const runs = d3.group(trees.filter((tree) => tree.run != null), (tree) => tree.run);
  for (const { not_started: missing, updated } of trees.filter((tree) => tree.not_started)) {
    const results = runs.get(missing.run) ?? [], started = new Set(results.map((result) => result.task));
    const failures = missing.tasks.filter(({ task }) => !started.has(task));
    runs.set(missing.run, results.concat(failures.map(({ task, cause, detail }) => ({ id: `task ${task}`, task, cause, detail, updated, tokens: 0 }))));
  }
  return runs;
}

export function summary(results) {
  const causes = d3.rollups(results.filter((result) => !isSolved(result)), (group) => group.length, outcome);
  return {
    count: results.length,
    noun: new Set(results.map((result) => result.task)).size < results.length ? "tree" : "task", // A trainer makes many trees of each task.
    solved: d3.sum(results, isSolved),
    tokens: d3.sum(results, (result) => result.tokens),
    causes: causes.sort((a, b) => b[1] - a[1]),
    updated: d3.max(results, (result) => result.updated),
  };
}

/** The chance of a split this uneven, either way, between runs that are equally good. */
export function signTest(wins, losses) {
  const all = wins + losses;
  let logChance = -all * Math.LN2, tail = 0;
  for (let fewer = 0; fewer <= Math.min(wins, losses); logChance += Math.log((all - fewer) / ++fewer)) tail += Math.exp(logChance);
  return Math.min(1, 2 * tail);
}
