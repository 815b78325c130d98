// The panel about the selected node.

import { nodeButtons } from "./actions.js";
import { compareChooser } from "./compare.js";
import { conversation, reply } from "./conversation.js";
import { diffTab } from "./diff.js";
import { badge, button, ends, fill, h, refill, state, switcher } from "./dom.js";
import { expandForm } from "./expand.js";
import { bytes, count, duration, marks, named, printable, title } from "./format.js";
import { fields } from "./step.js";
import { changeDetector, load, restartable, unlessSame } from "./waiting.js";

export function nodePanel(context) {
  const { model, source, address, signal } = context, about = h("div.about"), form = source.writable && expandForm(context);
  const restart = restartable(signal);

  model.on("selection", () => {
    const untilNext = restart();
    fill(about, model.selected ? parts(model.selected, untilNext) : state("Select a node to see what it did."));
  });

  function parts(node, signal) {
    const badges = h("div.badges"), scores = h("dl.scores"), buttons = nodeButtons(context, node), body = h("div.tab"), heading = h("h2");
    const record = async (signal) => (await source.path(node.id, 1, signal))[0];
    const sameDetails = unlessSame(details);
    // Each has what it shows, and what must change for it to be shown again.
    const tabs = {
      Output: [async (signal) => reply(await record(signal)), () => []],
      Conversation: [(signal) => conversation(context, node, signal), () => []],
      ...(source.live && { Files: [async (signal) => diffTab(context, node, signal), () => []] }),
      Details: [async (signal) => sameDetails(...detailed(node.facts, await record(signal))), ({ reward, estimate, later }) => [node.latest, reward, estimate, later?.size]],
    };
    let tab = Object.hasOwn(tabs, address.get("tab")) ? address.get("tab") : "Output";
    const changed = changeDetector(), tabChanged = changeDetector();

    function showTab() {
      const [content, dependsOn] = tabs[tab], exists = model.exists(node);
      if (!changed(tab, exists, ...dependsOn(node.facts))) return;
      const waiting = tabChanged(tab) ? "Loading…" : null;
      load(body, signal, waiting, exists ? content : async () => state("At this moment of the replay, this node is not made yet."));
    }

    function update() {
      const facts = model.exists(node) ? node.facts : { state: "ready" }, twin = model.byId.get(facts.link);
      const names = [node === model.root && "root", node === model.best ? "best" : model.bestPath.has(node) && "on the best path", ...marks({ ...facts, link: null })];
      const twinLink = twin && button(`same state as ${named(twin)}`, () => model.select(twin), { class: "link" });
      refill(heading, ends(title(node)));
      refill(badges, h("span", `${named(node)} · depth ${count(node.depth)}`), h("code", node.id), names.filter(Boolean).map((name) => badge(name)), twinLink);
      const metrics = { Reward: "reward", Value: "value", Visits: "visits", Stored: "stored", Fork: "latency" };
      const figure = (metric) => model.text(metric, metric === "latency" && !facts.latency ? null : facts[metric]);
      refill(scores, Object.entries(metrics).map(([name, metric]) => h("div", h("dt", name), h("dd", figure(metric)))));
      buttons.update();
      showTab();
    }

    model.on("facts shape", update, signal);
    update();
    const chooseTab = (name) => (address.keep({ tab: (tab = name) === "Output" ? null : name }), showTab());
    return [h("div.head", heading, badges, scores, buttons.element, compareChooser(context, node, signal)), switcher("About the node", Object.keys(tabs), tab, chooseTab), body];
  }

  return h("aside.panel", { "aria-label": "Node" }, about, form);
}

/** In a replay, what has changed `later` and has no history is not shown. */
function detailed(facts, { size, timings, created, scores, metadata, ...record }) {
  const { later } = facts, { reward, estimate } = later ? { estimate: record.estimate, ...facts } : record;
  const further = Object.entries(later?.has("scores") ? {} : scores).filter(([name, value]) => name !== "reward" || value !== record.reward);
  const others = Object.fromEntries(further.map(([name, value]) => [`“${name}”`, value]));
  const all = { Reward: reward, ...others, Prior: later?.has("prior") ? null : record.prior, Estimate: estimate };
  return [all, size, timings, created, later?.has("metadata") ? null : metadata];
}

function details(scores, size, timings, created, metadata) {
  const list = (heading, rows) => [h("h3", heading), h("dl.facts", Object.entries(rows).map(([name, value]) => [h("dt", printable(name)), h("dd", String(value ?? "–"))]))];
  return [
    list("Scores", scores),
    list("Delta over the parent", { Memory: bytes(size.memory), Disk: bytes(size.disk), "New in the store": bytes(size.stored) }),
    list("Timings", {
      Made: new Date(created * 1000).toLocaleString(),
      [`Fork (${timings.start})`]: duration(timings.restore_ms),
      Run: duration(timings.run_ms),
      Capture: duration(timings.capture_ms),
    }),
    (!metadata || Object.keys(metadata).length > 0) && [h("h3", "Metadata"), metadata ? fields(metadata) : h("p.note", "It changed after this moment.")],
  ];
}
