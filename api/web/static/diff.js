// The files that differ between two nodes, each with what is different about it.

import { badge, h, state } from "./dom.js";
import { bytes, count, named, printable } from "./format.js";
import { text } from "./step.js";
import { load, sleep } from "./waiting.js";

const MAX_FILES = 500;
const MAX_COLOURED_LINES = 3000;
const SETTLE_MS = 200; // A comparison takes two VMs, which a node that is only passed over is not worth.
const LINES = { "@": "span.hunk", "+": "span.added", "-": "span.removed" };
const TYPES = { file: "a file", symlink: "a link", other: "a special file" };

export function diffTab({ source, model }, node, signal) {
  const result = h("div"), others = () => ({ parent: node.parent, root: model.root, best: model.best });
  const against = h("input", { list: "other-nodes", required: true, "aria-label": "Compare files with", placeholder: "parent, root, best, or a node's number or id", value: node.parent ? "parent" : "" });

  function compare(event) {
    event?.preventDefault();
    const name = against.value.trim(), number = Number(/^(?:node )?(\d{1,12})$/i.exec(name.replaceAll(",", ""))?.[1]);
    const other = Object.hasOwn(others(), name.toLowerCase()) ? others()[name.toLowerCase()] : (model.byId.get(name) ?? model.nodes.find((each) => each.number === number));
    load(result, signal, "Comparing the two machines…", async (signal) => {
      if (!other && !/^[0-9a-f]{16}$/.test(name)) return state(name ? `There is no node “${printable(name)}” here.` : "Name a node to compare with.");
      if (!event) await sleep(SETTLE_MS);
      return changes(await source.diff(node.id, other?.id ?? name, signal), [other ? named(other) : name, named(node)], true);
    });
  }

  compare();
  const names = h("datalist", { id: "other-nodes" }, Object.keys(others()).map((value) => h("option", { value })));
  return [h("form.row", { onsubmit: compare }, against, names, h("button", "Show")), result];
}

/** The `sides` are the names of the old and the new. `inOrder` says that one can be said to add to the other. */
export function changes({ files, patch, truncated }, sides, inOrder = false) {
  if (!files.length) return state("No file differs.");
  const hunks = hunksByPath(patch), statuses = inOrder ? {} : { added: `only in ${sides[1]}`, removed: `only in ${sides[0]}`, changed: "differs" };
  let room = MAX_COLOURED_LINES;

  function item(file) {
    const lines = hunks.get(file.path) ?? [], line = (each) => h(LINES[each[0]] ?? "span", `${printable(each)}\n`);
    const body = lines.length > 0 && ((room -= lines.length) < 0 ? text(lines.join("\n"), "pre.patch") : h("pre.patch", lines.map(line)));
    const told = notes(file, sides, lines.length > 0).filter(Boolean).map((note) => h("small", printable(note)));
    return h("li", h("div", badge(statuses[file.status] ?? file.status, file.status), h("code", printable(file.path))), told, body);
  }

  return [
    h("p.note.patch-key", h("span.removed", `− ${sides[0]}`), h("span.added", `+ ${sides[1]}`)),
    h("ul.files", files.slice(0, MAX_FILES).map(item), files.length > MAX_FILES && h("li", `and ${count(files.length - MAX_FILES)} more, which \`treesearch diff\` lists`)),
    truncated && !files.some((file) => file.left_out) && h("p.note", "More files differ than can be listed."),
  ];
}

/** What its lines do not tell. */
function notes(file, [old, fresh], hasLines) {
  const { before, type, size, target, binary, left_out: leftOut } = file;
  const differs = (name, what, show = String) => before && before[name] !== file[name] && `${what} ${show(before[name])} in ${old}, and ${show(file[name])} in ${fresh}.`;
  return [
    differs("type", "It is", (kind) => TYPES[kind]),
    before?.target && target ? differs("target", "The link leads to") : (target ?? before?.target) && `The link leads to ${target ?? before.target}.`,
    differs("owner", "Its owner and group are"),
    before?.type === type && differs("mode", "Its mode is", (mode) => mode.toString(8)),
    !before && type === "other" && "It is a special file, such as a socket or a pipe.",
    binary && `It is not text, and has ${bytes(size)}.`,
    leftOut === "too_large" && `Its text is left out, since it is too large to show (${bytes(Math.max(size, before?.size ?? 0))}).`,
    leftOut === "limit" && "Its text is left out, since the whole difference is too large.",
    !before && type === "file" && !size && !hasLines && "It is empty.",
  ];
}

/** A header names its file twice, in quotes and with octal escapes if the name is not plain. */
function hunksByPath(patch) {
  const sections = patch.split(/(?<=^|\n)diff --git /).filter(Boolean).map((section) => {
    const [header, ...lines] = section.replace(/\n$/, "").split("\n"), [, quoted, bare] = /^(?:"a([^"]*)"|a(\S*))/.exec(header);
    const first = lines.findIndex((line) => line.startsWith("@@"));
    const data = Uint8Array.from((quoted ?? bare).match(/\\[0-7]{3}|./gs), (piece) => (piece.length > 1 ? parseInt(piece.slice(1), 8) : piece.charCodeAt(0)));
    return [new TextDecoder().decode(data), first < 0 ? [] : lines.slice(first)];
  });
  return new Map(sections);
}
