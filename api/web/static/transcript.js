// Actions and what they printed.

import { attempt, button, fill, h } from "./dom.js";
import { bytes, count, duration, plural, printable } from "./format.js";
import { pathTo } from "./model.js";

const SHORT = 20_000;
const ACTION_LINES = 12;
const STEPS_AT_ONCE = 20;

/** A long text starts as its head and tail, since laying out megabytes stalls the page. */
export function text(whole, name = "pre") {
  if (whole.length <= SHORT) return h(name, printable(whole));
  const more = button(`Show ${count(whole.length - SHORT)} more characters`, () => fill(element, printable(whole)), { class: "link more" });
  const element = h(name, printable(whole.slice(0, SHORT / 2)), more, printable(whole.slice(-SHORT / 2)));
  return element;
}

const folded = (summary, content) => h("details", h("summary", summary), content);

function actionBlocks({ run, write, patch, session, input, sequence, noop, agent, reply, ...options }) {
  const contents = (file) => (typeof file === "string" ? file : (file.text ?? (file.omitted ? `(${bytes(file.omitted)}, not kept)` : "(binary)")));
  const file = ([path, content]) => `write ${path}\n${contents(content)}`;
  run ??= agent;
  if (Array.isArray(run) && run.length === 4 && run.slice(0, 3).join(" ") === "/bin/bash -l -c") run = run[3]; // As E2B's clients send a line.
  const word = (argument) => (/^[\w./=:-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`);
  const what =
    run !== undefined ? `$ ${Array.isArray(run) ? run.map(word).join(" ") : run}`
    : write ? Object.entries(write).map(file).join("\n")
    : session ? `${session}> ${input}`
    : patch;
  const names = Object.keys(options), lines = what?.trimEnd().split("\n") ?? [];
  return [
    sequence?.map(actionBlocks),
    noop && h("p.note", "Nothing was run."),
    reply && replyBlocks(reply),
    what ? text(lines.slice(0, ACTION_LINES).join("\n"), "pre.action") : null,
    lines.length > ACTION_LINES && folded(plural(lines.length - ACTION_LINES, "more line"), text(lines.slice(ACTION_LINES).join("\n"))),
    names.length > 0 && folded(`with ${names.join(", ")}`, fields(options)),
  ];
}

/** The text and the tool calls of a model's reply, in any of the three APIs. */
function replyBlocks(reply) {
  const list = (value) => (Array.isArray(value) ? value.filter(Boolean) : []), message = reply.choices?.[0]?.message;
  const parts = [{ text: message?.content }, ...list(message?.tool_calls).map((call) => call.function ?? call), ...list(reply.content), ...list(reply.output).flatMap((item) => [item, ...list(item.content)])];
  const given = (part) => (typeof part.arguments === "string" ? part.arguments : JSON.stringify(part.input));
  return [
    parts.map((part) => (part.name ? text(`${part.name} ${given(part)}`, "pre.action") : part.text && typeof part.text === "string" && text(part.text, "pre.message"))),
    folded("the whole reply", text(JSON.stringify(reply, null, 1))),
  ];
}

/** Unlike in JSON, a string's lines stay lines. */
export function fields(object) {
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return h("dl.fields", Object.entries(object).map(([name, value]) => h("div", h("dt", printable(name)), h("dd", text(shown(value))))));
}

/** Graders and tools often answer with one JSON object, which is easier to read by its fields. */
function output(stdout) {
  const exact = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value); // Or large ones are rounded.
  try {
    const parsed = stdout.length <= SHORT && JSON.parse(stdout, exact);
    if (Object.getPrototypeOf(parsed) === Object.prototype) return [fields(parsed), folded("the JSON as printed", text(stdout))];
  } catch {}
  return text(stdout);
}

function ending(seen, ...facts) {
  const failed = seen.timed_out || (seen.exit_code && !(seen.unfinished && seen.exit_code < 0));
  return h(failed ? "small.error" : "small", [...facts, duration(seen.duration_ms), seen.truncated && "output truncated", !seen.stdout && !seen.stderr && "no output"].filter(Boolean).join(" · "));
}

function withResult(action, seen) {
  if (!seen || action.noop) return actionBlocks(action);
  if (action.sequence && seen.steps) return eachWithResult(action, seen);
  const status = seen.timed_out ? "timed out" : seen.unfinished ? "not seen to end" : seen.request ? "called the model" : `exit ${seen.exit_code}`;
  return [
    actionBlocks(action),
    seen.stdout ? output(seen.stdout) : null,
    seen.stderr ? text(seen.stderr, "pre.stderr") : null,
    seen.request && folded("its call to the model", text(JSON.stringify(seen.request, null, 1))),
    ending(seen, status),
  ];
}

function eachWithResult({ sequence, ...options }, seen) {
  const blocks = sequence.map((action, at) => [withResult(action, seen.steps[at]), at >= seen.steps.length && h("small", "not run")]);
  const status = seen.exit_code ? `the first failure was exit ${seen.exit_code}` : seen.unfinished ? "no failure so far" : "none failed";
  return [
    seen.dropped > 0 && h("p.note", `${plural(seen.dropped, "earlier action")} not kept.`),
    blocks,
    actionBlocks(options),
    ending(seen, plural(sequence.length + (seen.dropped ?? 0), "action"), status),
  ];
}

export function step({ parent, action, observation, metadata }) {
  if (!action) return h("p.note", parent ? "A checkpoint of a sandbox." : "The root: the template as it booted.");
  return h("div.step", typeof metadata.message === "string" && text(metadata.message, "pre.message"), withResult(action, observation));
}

/** The steps from the root. Paths can be thousands long, so the earlier ones are fetched on request. */
export async function transcript(source, node) {
  const unread = pathTo(node).slice(node.parent ? 1 : 0), list = h("ol.transcript");
  const earlier = button("", attempt(readMore));

  async function readMore() {
    const records = await Promise.all(unread.slice(-STEPS_AT_ONCE).map((each) => source.node(each.id)));
    unread.length -= records.length;
    list.prepend(...records.map((record) => h("li", { value: record.depth }, step(record))));
    fill(earlier, `Show earlier steps (${plural(unread.length, "step")} left)`).hidden = !unread.length;
  }

  await readMore();
  return [earlier, list];
}
