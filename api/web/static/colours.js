// What a node looks like, and the legend that says so.

import { fill, h } from "./dom.js";
import { bytes, count, duration, hasFailed, score } from "./format.js";

/** One that is `exact` is a score, and one that is `signed` is coloured by its side of zero. */
export const METRICS = {
  reward: { name: "Reward", text: score, exact: true },
  advantage: { name: "Advantage", text: score, exact: true, signed: true },
  value: { name: "Value", text: score, exact: true },
  visits: { name: "Visits", text: count, spread: Math.log1p },
  latency: { name: "Fork latency", text: duration, spread: Math.log1p },
  stored: { name: "Stored", text: bytes, spread: Math.log1p },
};

const SHADES = 33;

/** The theme's colours, for a canvas. */
export function palette() {
  const style = getComputedStyle(document.documentElement);
  const names = ["canvas", "text", "muted", "edge", "faint", "best", "accent", "danger", "link", "unscored", "ramp", "signed", "mono"];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
  const shades = (stops) => d3.quantize(d3.piecewise(d3.interpolateLab, stops.split(/\s+/)), SHADES);
  return { ...colours, ramp: shades(colours.ramp), signed: shades(colours.signed) };
}

/** The range of the chosen metric, and each node's shade in it: -1 for a node that has no such number. */
export function shading({ shown, metric }) {
  const { spread = Number, signed } = METRICS[metric];
  // The root was never forked or stored, and its zeros would flatten the scale.
  const of = (facts) => (facts.parent || spread === Number || metric === "visits" ? facts[metric] : null);
  let [low, high] = d3.extent(shown, (node) => of(node.facts));
  if (signed && low !== undefined) [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  const start = spread(low), span = spread(high) - start;
  const fraction = (value) => (span ? Math.min(Math.max((spread(value) - start) / span, 0), 1) : signed ? 0.5 : 1);
  return { low, high, ramp: signed ? "signed" : "ramp", shade: (facts) => (of(facts) === null ? -1 : Math.round(fraction(of(facts)) * (SHADES - 1))) };
}

/** A square is terminal, a hollow mark pruned, a red cross failed, and a ring pinned. */
export function drawMark(pen, x, y, radius, facts, colour, colours) {
  const outline = (size) => {
    pen.beginPath();
    if (facts.terminal) pen.rect(x - size, y - size, 2 * size, 2 * size);
    else pen.arc(x, y, size, 0, 2 * Math.PI);
  };
  const stroke = (style, width) => (Object.assign(pen, { strokeStyle: style, lineWidth: width }), pen.stroke());
  const hollow = facts.state !== "ready" && radius >= 2;
  outline(hollow ? radius - 0.7 : radius);
  pen.fillStyle = hollow ? colours.canvas : colour;
  pen.fill();
  if (hollow) stroke(colour, radius > 4 ? 1.8 : 1.2);
  if (facts.pinned) outline(radius + 3), stroke(colours.text, 1.3);
  if (hasFailed(facts) && radius >= 3) {
    const arm = radius * 0.42, across = x + radius + 1, above = y - radius + 1;
    pen.beginPath();
    for (const slant of [-arm, arm]) pen.moveTo(across - arm, above - slant), pen.lineTo(across + arm, above + slant);
    stroke(colours.canvas, 3.5);
    stroke(colours.danger, 1.6);
  }
}

export function legend(model, signal) {
  const scale = h("span.scale"), kinds = h("span.kinds");

  function drawScale() {
    const { low, high, ramp: stops } = shading(model), { name, spread } = METRICS[model.metric], ramp = h("i.ramp");
    const text = (value) => model.text(model.metric, value);
    ramp.style.background = `linear-gradient(to right, ${palette()[stops]})`;
    fill(scale, h("b", spread ? `${name} (log)` : name), low === undefined ? "none yet" : [text(low), ramp, text(high)]);
  }

  function drawKinds() {
    const colours = palette();
    const sample = (facts, colour = colours.muted) => {
      const canvas = h("canvas", { width: 40, height: 40 }), pen = canvas.getContext("2d");
      pen.scale(2, 2);
      drawMark(pen, 10, 10, 5, { state: "ready", ...facts }, colour, colours);
      return canvas;
    };
    const samples = {
      "best path": h("i.best-line"),
      "same state": h("i.link-line"),
      unscored: sample({}, colours.unscored),
      pruned: sample({ state: "pruned" }),
      failed: sample({ failed: true }),
      terminal: sample({ terminal: true }),
      pinned: sample({ pinned: true }),
    };
    fill(kinds, Object.entries(samples).map(([name, picture]) => h("span", picture, name)));
  }

  model.on("facts", drawScale);
  addEventListener("themechange", () => (drawScale(), drawKinds()), { signal });
  drawKinds();
  return h("div.legend", { role: "group", "aria-label": "Legend" }, scale, kinds);
}
