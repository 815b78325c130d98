// One step: its action, and what that printed.

import { button, fill, folded, h } from "./dom.js";
import { bytes, count, duration, plural, printable, shellLine } from "./format.js";
import { onScreen, redraws } from "./screen.js";

const SHORT = 20_000;
const ACTION_LINES = 12;

/** A long text starts as its head and tail, since laying out megabytes stalls the page. */
export function text(whole, name = "pre") {
  if (whole.length <= SHORT) return h(name, printable(whole));
  const more = button(`Show ${count(whole.length - SHORT)} more characters`, () => fill(element, printable(whole)), { class: "link more" });
  const element = h(name, printable(whole.slice(0, SHORT / 2)), more, printable(whole.slice(-SHORT / 2)));
  return element;
}

/** What a program drew over can still be read. */
export const screen = (output, name) => [text(onScreen(output), name), redraws(output) && folded("as it was written", text(output))];

/** Unlike in JSON, a string's lines stay lines. */
export function fields(object) {
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return h("dl.fields", Object.entries(object).map(([name, value]) => h("div", h("dt", printable(name)), h("dd", text(shown(value))))));
}

/** Graders and tools often answer with one JSON object, which is easier to read by its fields. */
export function output(written) {
  const exact = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value); // Or large ones are rounded.
  try {
    const parsed = written.length <= SHORT && JSON.parse(written, exact);
    if (Object.getPrototypeOf(parsed) === Object.prototype && Object.keys(parsed).length) return [fields(parsed), folded("the JSON as written", text(written))];
  } catch {}
  return screen(written);
}

function actionBlocks({ run, write, patch, session, input, sequence, noop, agent, reply, ...options }) {
  const contents = (file) => (typeof file === "string" ? file : (file.text ?? (file.omitted ? `(${bytes(file.omitted)}, not kept)` : "(binary)")));
  const file = ([path, content]) => `write ${path}\n${contents(content)}`;
  run ??= agent;
  if (Array.isArray(run) && run.length === 4 && run.slice(0, 3).join(" ") === "/bin/bash -l -c") run = run[3]; // As E2B's clients send a line.
  const what =
    run !== undefined ? `$ ${Array.isArray(run) ? shellLine(run) : run}`
    : write ? Object.entries(write).map(file).join("\n")
    : session ? `${session}> ${input}`
    : patch;
  const names = Object.keys(options), lines = what?.trimEnd().split("\n") ?? [];
  return [
    sequence?.map(actionBlocks),
    noop && h("p.note", "Nothing was run."),
    reply && folded("the reply as it was sent", text(JSON.stringify(reply, null, 1))),
    what && text(lines.slice(0, ACTION_LINES).join("\n"), "pre.action"),
    lines.length > ACTION_LINES && folded(plural(lines.length - ACTION_LINES, "more line"), text(lines.slice(ACTION_LINES).join("\n"))),
    names.length > 0 && folded(`with ${names.join(", ")}`, fields(options)),
  ];
}

const outputs = (seen) => [seen.stdout && output(seen.stdout), seen.stderr && screen(seen.stderr, "pre.stderr")];
const notRun = (action) => h("div.not-run", actionBlocks(action), h("small", "not run"));

function ending(seen, ...facts) {
  const silent = !seen.stdout && !seen.stderr && !seen.request_path;
  const all = [...facts, duration(seen.duration_ms), seen.truncated && "output truncated", silent && "no output"];
  return h(seen.timed_out || seen.exit_code > 0 ? "small.error" : "small", all.filter(Boolean).join(" · "));
}

function withResult(action, seen) {
  if (!seen || action.noop) return actionBlocks(action);
  if (action.sequence) return eachWithResult(action, seen);
  const status = seen.timed_out ? "timed out" : seen.unfinished ? "not seen to end" : seen.request_path ? "called the model" : `exit ${seen.exit_code}`;
  return [actionBlocks(action), outputs(seen), ending(seen, status)];
}

/** A sequence within another, or one that the first release ran, has each step's exit code but only their joint output. */
function eachWithResult({ sequence, ...options }, seen) {
  const { steps, exit_codes: codes } = seen, ran = (steps ?? codes ?? sequence).length;
  const byCode = (action, code) => [actionBlocks(action), code !== undefined && h(code ? "small.error" : "small", `exit ${code}`)];
  const blocks = sequence.map((action, at) => (at >= ran ? notRun(action) : steps ? withResult(action, steps[at]) : byCode(action, codes?.[at])));
  const status = seen.exit_code ? `the first failure was exit ${seen.exit_code}` : seen.unfinished ? "no failure so far" : "none failed";
  const all = plural(sequence.length + (seen.dropped ?? 0), "action");
  return [
    seen.dropped > 0 && h("p.note", `${plural(seen.dropped, "earlier action")} not kept.`),
    blocks,
    !steps && (seen.stdout || seen.stderr) && [h("small", "Their output together:"), outputs(seen)],
    actionBlocks(options),
    ending(seen, ran < sequence.length ? `${count(ran)} of ${all} ran` : all, status),
  ];
}

export function step({ parent, action, observation }) {
  if (!action) return h("p.note", parent ? "A checkpoint of a sandbox." : "The start: the template as it booted.");
  return h("div.step", withResult(action, observation));
}
