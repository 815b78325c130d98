// Running a command in a new child. There is one form for all nodes, so nothing that is typed in it is lost.

import { button, fill, h, sentence } from "./dom.js";
import { named, printable } from "./format.js";

const MAX_ROWS = 8;

export function expandForm({ source, model, sync }) {
  const attributes = { required: true, rows: 1, spellcheck: "false", autocapitalize: "off", "aria-label": "Command", placeholder: "Run in a new child" };
  const command = h("textarea.code", { ...attributes, oninput: resize, onkeydown });
  const timeout = h("input", { type: "number", min: 1, max: 86400, value: 60, required: true, "aria-label": "Timeout in seconds", title: "Timeout in seconds" });
  const submit = h("button.primary", "Expand"), runs = h("div.runs", { role: "status" });
  const form = h("form.row", { onsubmit }, command, h("label", timeout, " s"), submit), element = h("div.expand", runs, form);
  /** By what they run, those that seemed to fail. Each keeps its key, so that no retry runs it twice. */
  const failed = new Map();

  function resize() {
    command.rows = Math.min(command.value.split("\n").length, MAX_ROWS);
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!submit.disabled) form.requestSubmit();
  }

  function onsubmit(event) {
    event.preventDefault();
    const node = model.selected, action = { run: command.value, timeout: timeout.valueAsNumber }, name = JSON.stringify([node.id, action]);
    const key = `browser-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
    command.value = "";
    resize();
    send(failed.get(name) ?? { name, node, action: { ...action, key }, row: runs.appendChild(h("div")) });
  }

  async function send(run) {
    const { name, node, action, row } = run, what = h("code", printable(action.run)), dismiss = button("Dismiss", () => (failed.delete(name), row.remove()));
    failed.delete(name);
    fill(row, h("span", { "aria-busy": "true" }, `Running on ${named(node)}`), what);
    try {
      const { id } = await source.expand(node.id, action);
      await sync();
      if (run.restored && command.value === action.run) command.value = "";
      const child = model.byId.get(id) ?? node, show = () => (row.remove(), model.replaying && model.replay(null), model.select(child));
      // What is being typed must not find itself under another node.
      if (model.selected === node && !command.value && !model.other) show();
      else fill(row, h("span", "Made ", button(named(child), show, { class: "link" })), what, h("div.buttons", dismiss));
    } catch (error) {
      failed.set(name, run);
      fill(row, h("span.error", sentence(error.message)), what, h("div.buttons", button("Retry", () => send(run)), dismiss));
      run.restored = !command.value;
      command.value ||= action.run;
      resize();
    }
  }

  model.on("selection facts", () => {
    const facts = model.selected?.latest;
    submit.disabled = !facts || facts.state !== "ready" || Boolean(facts.terminal) || model.deleted;
    form.hidden = submit.disabled && !command.value && document.activeElement !== command;
  });
  return element;
}
