// A table that sorts by any column, and shows a page of rows at a time.

import { button, fill, h, refill, state } from "./dom.js";
import { byName, count } from "./format.js";

const PAGE = 100;

/**
 * A column has a `name`, the value `of` a row, and either that value's `text` or the row's whole `cell`.
 * With an `address`, the order is kept there. `onpick` makes whole rows clickable.
 */
export function sortableTable(label, columns, { address, isCurrent = () => false, onpick } = {}) {
  const [, minus, kept] = /^(-?)(.*)$/s.exec(address?.get("sort") ?? "");
  let rows = [], shown = [], sorting = columns.find((column) => column.name === kept), descending = Boolean(minus), page = 0;
  const headers = columns.map((column) => h(column.numeric ? "th.numeric" : "th", { scope: "col" }, button(column.name, () => sortBy(column))));
  const body = h(onpick ? "tbody.picking" : "tbody", { onclick: pick }), range = h("span"), none = state("Nothing matches.");
  const earlier = button("Previous", () => turn(-1)), later = button("Next", () => turn(1));
  const pager = h("div.pager", earlier, range, later);
  const element = h("div.table", h("table", { "aria-label": label }, h("thead", h("tr", headers)), body), none, pager);

  function pick(event) {
    const row = shown[event.target.closest("tr")?.sectionRowIndex];
    if (row) onpick?.(row, event);
  }

  function sortBy(column) {
    descending = column === sorting ? !descending : Boolean(column.numeric);
    sorting = column;
    address?.keep({ sort: `${descending ? "-" : ""}${column.name}` });
    page = 0;
    draw();
  }

  function turn(step) {
    page += step;
    element.scrollTop = 0;
    draw();
  }

  function sorted() {
    if (!sorting) return rows;
    const order = (a, b) => (typeof a === "string" || typeof b === "string" ? byName(a, b) : a - b) * (descending ? -1 : 1);
    const keyed = rows.map((row) => [sorting.of(row), row]);
    return keyed.sort(([a], [b]) => (a == null) - (b == null) || (a != null && order(a, b)) || 0).map(([, row]) => row);
  }

  function draw(all = sorted()) {
    page = Math.max(0, Math.min(page, Math.ceil(rows.length / PAGE) - 1));
    const first = page * PAGE, lineOf = (test) => [...body.rows].find(test);
    shown = all.slice(first, first + PAGE);
    const focused = lineOf((line) => line.contains(document.activeElement))?.dataset.id;
    const cell = (row, column) => h(column.numeric ? "td.numeric" : "td", column.cell ? column.cell(row) : column.text(column.of(row)));
    refill(body, shown.map((row) => h("tr", { "data-id": row.id, "aria-current": isCurrent(row) && "true" }, columns.map((column) => cell(row, column)))));
    if (!body.contains(document.activeElement)) lineOf((line) => line.dataset.id === focused)?.querySelector("a, button")?.focus({ preventScroll: true });
    headers.forEach((header, at) => (header.ariaSort = columns[at] !== sorting ? null : descending ? "descending" : "ascending"));
    fill(range, `${count(first + 1)}–${count(first + shown.length)} of ${count(rows.length)}`);
    earlier.disabled = page === 0;
    later.disabled = first + PAGE >= rows.length;
    pager.hidden = rows.length <= PAGE;
    none.hidden = rows.length > 0;
  }

  function show(latest, turnToCurrent = false) {
    rows = latest;
    const all = sorted(), at = turnToCurrent ? all.findIndex(isCurrent) : -1;
    if (at >= 0) page = Math.floor(at / PAGE);
    draw(all);
    if (at >= 0) body.rows[at % PAGE].scrollIntoView({ block: "nearest" });
  }

  return { element, show };
}
