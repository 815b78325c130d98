// The slider that replays a search.

import { button, fill, h, notify, sleep } from "./dom.js";
import { count, duration } from "./format.js";

const PLAY_STEPS = 120;
const PLAY_MS = 8000;

export function replaySlider({ source, model, signal }) {
  let events = [], fetchedAt = null, fetching = Promise.resolve(), playing = null;
  const slider = h("input", { type: "range", min: 1, "aria-label": "Replay", oninput: () => (setPlaying(null), seek(slider.valueAsNumber)) });
  const toggle = button("", () => (playing ? setPlaying(null) : play()), { class: "play" });
  const caption = h("output");

  async function fetchEvents() {
    const { cursor, tree } = model;
    if (fetchedAt === cursor) return;
    fill(caption, "Loading the history…");
    events = events.concat(await source.history(tree.id, events.at(-1)?.cursor ?? 0));
    fetchedAt = cursor;
  }

  let wanted;
  async function seek(moment) {
    wanted = moment;
    await (fetching = fetching.then(fetchEvents).catch((error) => notify(error.message, true)));
    if (wanted !== moment) return;
    wanted = undefined;
    model.replay(moment < model.nodes.length ? moment : null, events);
  }

  async function play() {
    const run = setPlaying({}), total = model.nodes.length, step = Math.ceil(total / PLAY_STEPS);
    for (let moment = model.replaying ? model.shown.length : 1; playing === run && !signal.aborted; moment += step) {
      await seek(moment < total ? moment : Infinity);
      if (moment >= total) return setPlaying(null);
      await sleep(Math.min(400, (PLAY_MS * step) / total));
    }
  }

  function setPlaying(run) {
    fill(toggle, run ? "Pause" : "Replay");
    return (playing = run);
  }

  model.on("facts", () => {
    const { nodes, shown } = model, elapsed = duration((shown.at(-1).latest.created - nodes[0].latest.created) * 1000);
    slider.max = nodes.length;
    if (wanted === undefined) slider.value = shown.length;
    fill(caption, model.replaying ? `node ${count(shown.length)} of ${count(nodes.length)}, at ${elapsed}` : `${elapsed} in all`);
  });
  setPlaying(null);
  return h("div.replay", toggle, slider, caption);
}
