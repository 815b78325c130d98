// A table that sorts by any column, and shows a page of rows at a time.

import { button, fill, h, state } from "./dom.js";
import { count } from "./format.js";

const PAGE = 100;

/** A column has a `name`, the value `of` a row, and either that value's `text` or the row's whole `cell`. */
export function sortableTable(label, columns, isCurrent = () => false) {
  let rows = [], sorting = null, descending = false, page = 0;
  const headers = columns.map((column) => h(column.numeric ? "th.numeric" : "th", { scope: "col" }, button(column.name, () => sortBy(column))));
  const body = h("tbody"), range = h("span"), none = state("Nothing matches.");
  const earlier = button("Previous", () => turn(-1)), later = button("Next", () => turn(1));
  const pager = h("div.pager", earlier, range, later);
  const element = h("div.table", h("table", { "aria-label": label }, h("thead", h("tr", headers)), body), none, pager);

  function sortBy(column) {
    descending = column === sorting ? !descending : Boolean(column.numeric);
    sorting = column;
    page = 0;
    headers.forEach((header, at) => (header.ariaSort = columns[at] !== column ? null : descending ? "descending" : "ascending"));
    draw();
  }

  function turn(step) {
    page += step;
    element.scrollTop = 0;
    draw();
  }

  function sorted() {
    if (!sorting) return rows;
    const { of } = sorting, order = descending ? d3.descending : d3.ascending;
    return rows.toSorted((a, b) => (of(a) == null) - (of(b) == null) || order(of(a), of(b)) || 0);
  }

  function draw() {
    page = Math.max(0, Math.min(page, Math.ceil(rows.length / PAGE) - 1));
    const first = page * PAGE, shown = sorted().slice(first, first + PAGE);
    const focused = [...body.rows].find((line) => line.contains(document.activeElement))?.dataset.id;
    const cell = (row, column) => h(column.numeric ? "td.numeric" : "td", column.cell?.(row) ?? column.text(column.of(row)));
    fill(body, shown.map((row) => h("tr", { "data-id": row.id, "aria-current": isCurrent(row) && "true" }, columns.map((column) => cell(row, column)))));
    [...body.rows].find((line) => line.dataset.id === focused)?.querySelector("a, button").focus({ preventScroll: true });
    fill(range, `${count(first + 1)}–${count(first + shown.length)} of ${count(rows.length)}`);
    earlier.disabled = page === 0;
    later.disabled = first + PAGE >= rows.length;
    pager.hidden = rows.length <= PAGE;
    none.hidden = rows.length > 0;
  }

  return { element, show: (latest) => ((rows = latest), draw()) };
}
