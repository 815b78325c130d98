// The hosts that run VMs, with the load, cache and health of each.

import { fill, h, refill } from "./dom.js";
import { byName, bytes, count, plural, printable } from "./format.js";
import { textFilter, totals } from "./overview.js";
import { poll } from "./poll.js";
import { sortableTable } from "./table.js";
import { pointerReleased } from "./waiting.js";

const REFRESH_MS = 2000;
const STATES = ["down", "starting", "draining", "drained", "ready"]; // Those that need a look come first.
const NEARLY_FULL = 0.9;

const urgency = (host) => STATES.indexOf(host.state);
const memoryUsed = (status) => status.memory_total_bytes - status.memory_available_bytes;
const diskUsed = (status) => status.disk_total_bytes - status.disk_free_bytes;

/** A column of what only a host that answers can tell. */
const measured = (name, of, cell, numeric = true) => ({
  name,
  numeric,
  of: ({ status }) => status && of(status),
  cell: ({ status }) => (status ? cell(status) : "–"),
});

function bar(share) {
  const element = h(share < NEARLY_FULL ? "span.bar" : "span.bar.full");
  element.style.setProperty("--share", `${100 * share}%`);
  return element;
}

/** A column of how full something is. */
function gauge(name, used, whole, format, note) {
  const share = (status) => used(status) / (whole(status) || 1);
  return measured(name, share, (status) => [
    h("span.gauge", bar(share(status)), format(used(status))),
    h("small", note?.(status) ?? `of ${format(whole(status))}`),
  ]);
}

const COLUMNS = [
  { name: "Host", of: (host) => host.name, cell: identity },
  { name: "State", of: urgency, cell: (host) => h("span.badge", { "data-kind": host.state }, host.state) },
  gauge("Load", (status) => status.load, (status) => status.cpus, (load) => load.toFixed(1), (status) => `on ${plural(status.cpus, "CPU")}`),
  gauge("VMs", (status) => status.running_vms, (status) => status.max_vms, count, (status) => `of ${count(status.max_vms)}, and ${count(status.hot_vms)} hot`),
  { name: "Sandboxes", of: (host) => host.sandboxes, text: count, numeric: true },
  gauge("Memory", memoryUsed, (status) => status.memory_total_bytes, bytes),
  gauge("Disk", diskUsed, (status) => status.disk_total_bytes, bytes),
  measured("Cache", (status) => status.cached_bytes, (status) => bytes(status.cached_bytes)),
  measured("Fetched", (status) => status.fetched_bytes, (status) => bytes(status.fetched_bytes)),
  measured("Uploaded", (status) => status.uploaded_bytes, (status) => [bytes(status.uploaded_bytes), h("small", `${bytes(status.served_bytes)} to peers`)]),
];

function identity({ id, name, state, problem, status }) {
  return [
    h("b", { title: printable(id) }, printable(name)),
    problem ? h(state === "down" ? "small.error" : "small", printable(problem)) : status && h("small", `${status.monitor} on ${status.accelerator}`),
  ];
}

function figures(hosts) {
  const sum = (of) => d3.sum(hosts, ({ status }) => status && of(status));
  const among = (state) => hosts.filter((host) => host.state === state).length;
  const others = STATES.filter((state) => state !== "ready" && among(state)).map((state) => `${count(among(state))}\u00a0${state}`);
  return [
    ["Ready", `${count(among("ready"))} of ${count(hosts.length)}`, others.join(", ")],
    ["Load", count(Number(sum((status) => status.load).toFixed(1))), `on ${plural(sum((status) => status.cpus), "CPU")}`],
    ["Running VMs", count(sum((status) => status.running_vms)), `and ${count(sum((status) => status.hot_vms))} hot`],
    ["Sandboxes", count(d3.sum(hosts, (host) => host.sandboxes))],
    ["Memory", bytes(sum(memoryUsed)), `of ${bytes(sum((status) => status.memory_total_bytes))}`],
    ["Cache", bytes(sum((status) => status.cached_bytes))],
  ];
}

export async function hostsView({ source, address, main, signal }) {
  let hosts = await source.hosts(signal);
  const table = sortableTable("Hosts", COLUMNS, { address }), summary = h("dl.totals");
  const filter = textFilter(address, "Filter hosts", "Name, id or state", draw);

  function draw() {
    table.show(filter.among(hosts, (host) => [host.name, host.id, host.state]).toSorted((a, b) => urgency(a) - urgency(b) || byName(a.name, b.name)));
    refill(summary, totals(figures(hosts)));
  }

  async function update(signal) {
    hosts = await source.hosts(signal);
    await pointerReleased();
    draw();
  }

  const head = h("div.row", h("h1", "Hosts"), poll(update, REFRESH_MS, signal).element, filter.element);
  document.title = "Hosts · treesearch";
  fill(main, h("section.list.hosts", head, summary, h("div.card", table.element)));
  draw();
}
