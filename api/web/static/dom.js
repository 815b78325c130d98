// Making elements. A string only ever becomes a text node.

const SVG = new Set(["svg", "g", "path", "line", "text", "circle"]);
const KEPT_END = 14;

/** `h("p.note", { title, onclick }, ...children)`. The attributes are optional, and false or null leaves a thing out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
  return element;
}

/** `fill` with elements, but those that are there already stay, along with their focus and any selected text. */
export function refill(element, ...children) {
  const wanted = present(children);
  wanted.forEach((child, at) => {
    const old = element.children[at];
    if (!old) element.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (element.children.length > wanted.length) element.lastElementChild.remove();
  return element;
}

export const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);
export const state = (...children) => h("div.state", children);
export const failure = (error) => h("p.state.error", { role: "alert" }, sentence(error.message));
export const sentence = (text) => text.replace(/^./, (letter) => letter.toUpperCase()).replace(/(?<![.…])$/, ".");
export const badge = (text, kind = text) => h("span.badge", { "data-kind": kind }, text);
export const folded = (summary, ...content) => h("details", h("summary", summary), content);

/** A name that loses its middle where it does not fit, since the names in a run differ only at their ends. */
export function ends(text) {
  const letters = [...text], cut = letters.length > 2 * KEPT_END ? letters.length - KEPT_END : letters.length;
  return h("span.ends", { title: text }, h("span", letters.slice(0, cut).join("")), h("span", letters.slice(cut).join("")));
}

export function select(label, options, chosen, onchange) {
  const items = [...options].map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) }, items);
}

/** Buttons of which one is pressed. */
export function switcher(label, names, chosen, onchoose) {
  const press = (name) => buttons.forEach((each, at) => each.setAttribute("aria-pressed", names[at] === name));
  const buttons = names.map((name) => button(name, () => (press(name), onchoose(name))));
  press(chosen);
  return h("div.switcher", { role: "group", "aria-label": label }, buttons);
}

export function dialog(name, title, ...children) {
  const element = h(name, { "aria-label": title, onclose: () => element.remove() }, children);
  document.body.append(element);
  element.showModal();
  return element;
}

let noticeTimer;

export function notify(text, isError = false) {
  fill(document.getElementById("notice"), h(isError ? "p.error" : "p", sentence(text)));
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => fill(document.getElementById("notice")), isError ? 10_000 : 4000);
}

/** An event handler that ignores its control while it works, and tells of its failure. */
export const attempt = (work) => async (event) => {
  event.preventDefault();
  const control = event.currentTarget;
  if (control.ariaBusy) return;
  control.ariaBusy = true;
  await work(event).catch((error) => error.name === "AbortError" || notify(error.message, true));
  control.ariaBusy = null;
};
