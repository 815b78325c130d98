// The slider that replays a search.

import { button, fill, h, notify } from "./dom.js";
import { count, duration, named } from "./format.js";
import { sleep } from "./waiting.js";

const PLAY_STEPS = 120;
const PLAY_MS = 8000;

/** Gives a function that brings the model's `events` as far as a cursor. Calls take turns. */
export function historyOf(source, model, signal) {
  let reached = -1, turn = Promise.resolve();
  async function fetchUpTo(cursor) {
    if (reached >= cursor) return;
    model.events = model.events.concat(await source.history(model.tree.id, reached < 0 ? 0 : (model.events.at(-1)?.cursor ?? 0), signal));
    reached = cursor;
  }
  return (cursor) => (turn = turn.catch(() => {}).then(() => fetchUpTo(cursor)));
}

export function replaySlider({ model, signal, loadHistory }) {
  let playing = null, wanted;
  const slider = h("input", { type: "range", min: 1, "aria-label": "Replay", oninput: () => (setPlaying(null), seek(slider.valueAsNumber)) });
  const toggle = button("", () => (playing ? setPlaying(null) : play()));
  const caption = h("output");

  async function seek(moment) {
    wanted = moment;
    if (!model.replaying) fill(caption, "Loading the history…");
    try {
      for (let cursor; cursor !== model.cursor && moment < model.nodes.length; ) await loadHistory((cursor = model.cursor));
    } catch (error) {
      if (!signal.aborted) notify(error.message, true);
      setPlaying(null);
      wanted = moment = Infinity;
    }
    if (wanted !== moment) return;
    wanted = undefined;
    model.replay(moment < model.nodes.length ? moment : null);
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
    const { nodes, shown } = model, elapsed = duration(model.elapsed(shown.at(-1)));
    slider.max = nodes.length;
    if (wanted === undefined) slider.value = shown.length;
    fill(caption, model.replaying ? `${named(shown.at(-1))} of ${count(nodes.at(-1).number)}, after ${elapsed}` : `${elapsed} in all`);
  });
  setPlaying(null);
  return h("div.replay", toggle, slider, caption);
}
