// Asking the server for news, and saying truly whether it answers.
//
// No request is held open. A browser has six connections to a server for all its tabs, and six tabs would take them all.

import { fill, h } from "./dom.js";

const LATE_MS = 4000;
const GIVE_UP_MS = 60_000;
const HIDDEN_MS = 10_000;

/** Calls `work(signal)` again and again. `now()` calls it at once. Calls take turns, so that changes arrive in order. */
export function poll(work, everyMs, signal, onDeleted) {
  const element = h("span.live", { role: "status" });
  const say = (text) => element.textContent === text || (fill(element, text).dataset.state = text);
  let turn = Promise.resolve(), timer;

  async function ask() {
    if (signal.aborted) return;
    const began = performance.now(), late = setTimeout(() => say("no answer…"), LATE_MS);
    let rest = everyMs;
    try {
      await work(AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]));
      say("live");
      rest += Math.min(4 * (performance.now() - began), LATE_MS); // A huge tree is laid out less often, which leaves time to use it.
    } catch (error) {
      if (error.status === 404 && error.type && onDeleted) return clearTimeout(timer), say("deleted"), onDeleted();
      if (!("status" in error || error instanceof DOMException)) reportError(error);
      say("reconnecting…");
    } finally {
      clearTimeout(late);
    }
    later(document.hidden ? HIDDEN_MS : rest);
  }

  const now = () => (turn = turn.then(ask));
  const later = (milliseconds) => (clearTimeout(timer), (timer = setTimeout(now, milliseconds)));
  document.addEventListener("visibilitychange", () => document.hidden || later(0), { signal });
  say("live");
  later(everyMs);
  return { element, now };
}
