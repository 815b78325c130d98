// The panel about the selected node.

import { expandForm, nodeButtons } from "./actions.js";
import { diffTab } from "./diff.js";
import { button, fill, h, load, state, switcher } from "./dom.js";
import { bytes, count, duration, marks, printable, score, title } from "./format.js";
import { fields, step, transcript } from "./transcript.js";

export function nodePanel(context) {
  const { model, source } = context, element = h("aside.panel", { "aria-label": "Node" });
  let tab = "Output", update = () => {};

  function open(node) {
    const badges = h("div.badges"), scores = h("dl.scores"), buttons = nodeButtons(context, node), body = h("div.tab");
    const form = source.writable && expandForm(context, node);
    const tabs = {
      Output: async () => step(await source.node(node.id)),
      Transcript: () => transcript(source, node),
      ...(source.live && { Files: async () => diffTab(context, node) }),
      Details: async () => details(await source.node(node.id)),
    };
    const showTab = (name) => load(body, "Loading…", tabs[(tab = name)]);

    update = () => {
      const { facts } = node, twin = model.byId.get(facts.link);
      const names = [node === model.best ? "best" : model.bestPath.has(node) && "on the best path", ...marks({ ...facts, link: null })];
      fill(
        badges,
        h("code", node.id),
        h("span", `depth ${count(node.depth)}`),
        names.filter(Boolean).map((name) => h("span.badge", { "data-kind": name }, name)),
        twin && button(`same state as ${twin.id.slice(0, 8)}`, () => model.select(twin), { class: "link" }),
      );
      const numbers = { Reward: score(facts.reward), Value: score(facts.value), Visits: count(facts.visits), Stored: bytes(facts.stored), Fork: duration(node.parent && facts.latency) };
      fill(scores, Object.entries(numbers).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
      buttons.update();
      if (form) form.hidden = node.latest.state !== "ready" || Boolean(node.latest.terminal);
    };
    const head = h("div.head", h("h2", title(node)), badges, scores, buttons.element);
    fill(element, head, switcher("About the node", Object.keys(tabs), tab, showTab), body, form);
    update();
    showTab(tab);
  }

  model.on("selection", () => (model.selected ? open(model.selected) : ((update = () => {}), fill(element, state("Select a node to see what it did.")))));
  model.on("facts shape", () => update());
  return element;
}

function details({ size, timings, scores, metadata, ...record }) {
  const list = (heading, facts) => [h("h3", heading), h("dl.facts", Object.entries(facts).map(([name, value]) => [h("dt", printable(name)), h("dd", value)]))];
  const further = Object.entries(scores).filter(([name, value]) => name !== "reward" || value !== record.reward);
  const named = Object.fromEntries(further.map(([name, value]) => [`“${name}”`, String(value)]));
  return [
    list("Scores", { Reward: String(record.reward ?? "–"), ...named, Prior: score(record.prior), Estimate: score(record.estimate) }),
    list("Delta over the parent", { Memory: bytes(size.memory), Disk: bytes(size.disk), "New in the store": bytes(size.stored) }),
    list("Timings", {
      Made: new Date(record.created * 1000).toLocaleString(),
      [`Fork (${timings.start})`]: duration(timings.restore_ms),
      Run: duration(timings.run_ms),
      Capture: duration(timings.capture_ms),
    }),
    Object.keys(metadata).length > 0 && [h("h3", "Metadata"), fields(metadata)],
  ];
}
