// Asking before a prune. Nothing goes that was not shown, and the server sees to that.

import { attempt, button, dialog, ends, fill, h, notify } from "./dom.js";
import { bytes, count, named, plural, title } from "./format.js";

const MAX_LISTED = 200;

export async function confirmPrune(context, node, changed = false) {
  const { source, model, sync } = context, closed = new AbortController();
  const [only, plan] = await Promise.all([source.prunable(node.id), source.prune(node.id, { dry_run: true })]);
  if (!only.length) return notify("Nothing here can be pruned: each snapshot is pinned, under a sandbox or gone already.");
  await sync();
  if (context.signal.aborted) return;
  if (model.replaying) model.replay(null);
  const doomed = d3.sort(only.map((id) => model.byId.get(id)).filter(Boolean), (each) => each.index), warning = h("div"), list = h("ul.doomed");

  function update() {
    const item = (each) => h("li", h("small", named(each)), h("code", ends(title(each))), h("b", each.facts.reward !== null && model.text("reward", each.facts.reward)));
    const best = model.doomed.has(model.best) && `This takes the best node: ${named(model.best)}, with reward ${model.text("reward", model.best.facts.reward)}. Pin it to keep it.`;
    fill(warning, best && h("p.warning", { role: "alert" }, best));
    fill(list, doomed.slice(0, MAX_LISTED).map(item), doomed.length > MAX_LISTED && h("li", `and ${count(doomed.length - MAX_LISTED)} more, which are marked in the graph`));
  }

  async function prune() {
    try {
      const done = await source.prune(node.id, { only });
      notify(`Pruned ${plural(done.nodes, "node")}, which freed ${bytes(done.bytes_freed)}.`);
    } catch (error) {
      if (error.status !== 409 || !error.message.includes("`only`")) throw error;
      return close(), confirmPrune(context, node, true);
    } finally {
      close();
    }
    await sync();
  }

  function close() {
    if (closed.signal.aborted) return;
    closed.abort();
    box.close();
    model.markDoomed([]);
  }

  model.on("facts", update, closed.signal);
  model.markDoomed(doomed);
  const box = dialog(
    "dialog.card.prune",
    "Prune",
    h("h2", `Prune ${plural(only.length, "node")}?`),
    changed && h("p.warning", "The tree changed while you were deciding, so nothing was pruned. This is what would go now."),
    warning,
    list,
    h("p", "This frees ", h("b.freed", bytes(plan.bytes_freed)), ". The records stay, but these nodes can never be forked again. They have a red ring in the graph."),
    h("div.buttons", button("Cancel", close), button("Prune", attempt(prune), { class: "danger" })),
  );
  box.addEventListener("close", close);
}
