// An exported file, as the page's source of data.

import { foldedText, shellLine } from "./format.js";
import { onScreen } from "./screen.js";

const read = (name) => JSON.parse(document.getElementById(`saved-${name}`).textContent);

export class Saved {
  static present = Boolean(document.getElementById("saved-outline"));
  live = false;
  writable = false;
  #nodes = new Map(read("nodes").map((node) => [node.id, node]));

  outline = async () => read("outline");
  history = async (_, after) => (after === 0 ? read("events") : []);

  async path(id, count) {
    const path = [];
    for (let node = this.#nodes.get(id); node && path.length < count; node = this.#nodes.get(node.parent)) path.push(node);
    return path.reverse();
  }

  /** As treesearch/exports/page_search.py does it. */
  async matches(_, text) {
    const wanted = foldedText(text);
    return [...this.#nodes.values()].filter((node) => shown(node).flatMap(withFields).some((each) => foldedText(each).includes(wanted))).map((node) => node.id);
  }
}

const strings = (value) => (typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(strings));

function withFields(text) {
  try {
    return text.includes("\\") && text.trimStart().startsWith("{") ? [text, ...strings(JSON.parse(text))] : text;
  } catch {
    return text;
  }
}

function shown({ action, observation, metadata, turn }) {
  const messages = [turn?.before, turn?.reply, turn?.after].flat().filter(Boolean);
  const calls = messages.flatMap((message) => message.tool_calls ?? []).map((call) => call.function);
  const outputs = strings([messages.map((message) => message.content), observation?.stdout, observation?.stderr, metadata.tests]);
  return [...strings([calls, turn?.reasoning, metadata.label, metadata.format_error]), ...typed(action ?? {}), ...outputs.map(onScreen)];
}

function typed({ sequence = [], write = {}, run, agent, reply, ...rest }) {
  const command = run ?? agent, files = Object.entries(write).map(([path, file]) => [path, file.text ?? (typeof file === "string" ? file : null)]);
  return [...sequence.flatMap(typed), ...strings([files, Array.isArray(command) ? [shellLine(command), command.join(" ")] : command, rest])];
}
