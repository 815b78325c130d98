// A path as the model saw it. Steps that no model chose are shown as they ran.

import { attempt, button, fill, folded, h } from "./dom.js";
import { count, named, plural, printable, score } from "./format.js";
import { fields, output, screen, step, text } from "./step.js";
import { changeDetector, load, unlessSame } from "./waiting.js";

const STEPS_AT_ONCE = 40;
const LONG_PROMPT = 1500;

/** Down from the start, or from below the node `shared`. Paths can be thousands long, so earlier steps come on request. */
export async function conversation({ source, model }, node, signal, shared) {
  const list = h("div.conversation"), earlier = button("", attempt(readMore));
  let records = [];
  const unread = () => node.depth - (shared?.depth ?? 0) - records.length;

  async function readMore() {
    if (unread()) records = [...(await source.path(records[0]?.parent ?? node.id, Math.min(unread(), STEPS_AT_ONCE), signal)), ...records];
    const item = (record, at) => {
      const before = shared && record.parent === shared.id ? [] : sentBefore(record, records[at - 1]), known = model.byId.get(record.id);
      return h("section", { "data-id": record.id }, before, known && h("h4", named(known), h("small", tokens(record.turn))), turn(record, records[at - 1], records[at + 1]));
    };
    fill(list, records.map(item));
    fill(earlier, `Show earlier steps (${plural(unread(), "step")} left)`).hidden = !unread();
  }

  await readMore();
  return [earlier, list, !records.length && step({}), ending({ source, model }, node, signal)];
}

/** One node alone: what the model said there, and what came of it. */
export const reply = (record) => [said(record.turn), step(record), record.turn?.after && folded("what the agent sent next", record.turn.after.map(message))];

const same = (one, other) => one.role === other?.role && one.content.trim() === other.content.trim();

/** What the prompt gained since the last step, less the model's last reply, which is on show already. */
function sentBefore({ turn }, previous) {
  if (!turn?.before) return [];
  const [first, ...rest] = turn.before, rewritten = turn.kept < previous?.turn?.length;
  const messages = first && !rewritten && same(first, previous?.turn?.reply) ? rest : turn.before;
  const note = turn.kept ? `The prompt was rewritten here. It kept only its first ${plural(turn.kept, "message")}.` : "A new prompt begins here.";
  return [rewritten && h("p.note", note), messages.map(message), tools(turn)];
}

function turn(record, previous, next) {
  const { turn, action, metadata } = record;
  if (!turn) return step(record);
  if (turn.after) {
    // An agent that drops a reply sends again what followed the one before.
    const repeated = previous?.turn?.after, news = repeated?.length < turn.after.length && repeated.every((each, at) => same(each, turn.after[at]));
    return [said(turn), turn.after.slice(news ? repeated.length : 0).map(message), tools(turn), folded("what the agent ran and printed", step(record))];
  }
  if (next?.turn?.before) return [said(turn), !action?.noop && folded("what ran, and all that it printed", step(record))];
  const error = typeof metadata.format_error === "string" && h("p.note.error", printable(metadata.format_error));
  return [said(turn), error, step(record), turn.before && !action?.noop && h("p.note", "The model has not seen this result on this path.")];
}

function said(turn) {
  if (!turn?.reply) return null;
  return h("div.message", { "data-role": "assistant" }, h("b", "assistant"), turn.reasoning && text(turn.reasoning, "pre.reasoning"), content(turn.reply));
}

function message(each) {
  const long = each.role !== "tool" && each.role !== "user" && each.content.length > LONG_PROMPT;
  const body = long ? folded(`${printable(each.content.slice(0, 80))}… (${count(each.content.length)} characters)`, content(each)) : content(each);
  return h("div.message", { "data-role": each.role }, h("b", each.role === "tool" ? "tool result" : each.role), body);
}

function content({ role, content, tool_calls: calls = [] }) {
  const call = ({ function: { name, arguments: given } }) => h("div.call", h("code", printable(name)), output(given));
  return [content && (role === "tool" ? output(content) : screen(content)), calls.map(call), !content && !calls.length && h("small", "empty")];
}

function tools({ tools = [] }) {
  const described = Object.fromEntries(tools.map(({ function: { name, description, parameters } }) => [name, `${description}\n${JSON.stringify(parameters)}`]));
  return tools.length > 0 && folded(`${plural(tools.length, "tool")} offered: ${printable(Object.keys(described).join(", "))}`, fields(described));
}

function tokens(turn) {
  const { prompt, completion, total } = turn?.tokens ?? {};
  return prompt != null && completion != null ? `${count(prompt)} tokens in, ${count(completion)} out` : total != null && plural(total, "token");
}

function cause({ terminal }, { action, observation, metadata }) {
  if (terminal === "errored") return "A fault ended the path here. That was not the policy's doing.";
  if (terminal === "truncated") {
    if (metadata.context_exceeded) return "The conversation outgrew the model's context.";
    if (metadata.ending === "truncated") return `The reply was cut off (${printable(String(metadata.finish_reason ?? "length"))}).`;
    return observation?.timed_out ? "The step timed out." : "The path was cut here, at a limit.";
  }
  if (!terminal) return "The path has not ended here.";
  if (metadata.finished) return "The model said that it was done.";
  return action?.reply && !observation?.request_path ? `The agent exited with ${observation.exit_code}.` : "The scorer ended the path here.";
}

/** It follows a regrade. In a replay, the facts may be from before the grader ran. */
function ending({ source, model }, node, signal) {
  const element = h("div.ending"), parts = unlessSame(endingParts);
  const changed = changeDetector();

  async function read(signal) {
    const [record] = await source.path(node.id, 1, signal), { facts } = node, known = (name) => (facts.later?.has(name) ? {} : record[name]);
    return parts(cause(facts, record), facts.reward !== null && model.text("reward", facts.reward), known("scores"), known("metadata").tests);
  }

  function update() {
    if (changed(node.latest, node.facts.reward, node.facts.terminal, node.facts.later?.size)) load(element, signal, null, read);
  }

  model.on("facts", update, signal);
  update();
  return element;
}

function endingParts(cause, reward, scores, tests) {
  const others = Object.entries(scores).filter(([name]) => name !== "reward");
  return [
    h("p", cause, reward && [" Reward ", h("b", reward), "."]),
    others.length > 0 && fields(Object.fromEntries(others.map(([name, value]) => [name, score(value)]))),
    typeof tests === "string" && [h("h3", "The grader's output"), screen(tests)],
  ];
}
