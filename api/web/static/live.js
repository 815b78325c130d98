// Keeping a model up to date.

import { fill, h, sleep } from "./dom.js";

const RETRY_MS = 2000;
const QUIET_MS = 1000;

/** `sync()` fetches what has changed. Calls take turns, so that changes arrive in order. */
export function follow(source, model, signal) {
  const element = h("span.live", { role: "status" });
  const say = (text) => element.textContent === text || (fill(element, text).dataset.state = text);
  let turn = Promise.resolve(), rest = 0;

  async function fetchChanges() {
    const changes = await source.outline(model.tree.id, model.cursor, signal);
    const began = performance.now();
    model.absorb(changes);
    rest = 200 + 8 * (performance.now() - began); // A huge tree is laid out less often, which leaves time to use it.
  }

  const sync = () => (turn = turn.then(fetchChanges, fetchChanges));

  async function watch() {
    for (let wait = 0; !signal.aborted; await sleep(rest)) {
      try {
        const news = await source.events(model.tree.id, { after: model.cursor, limit: 1, wait }, signal);
        if (news.length) await sync();
        else if (wait) rest = QUIET_MS; // A server that is stopping ends the wait, and a new one would hold it up.
        say("live");
        wait = 20;
      } catch (error) {
        if (error.status === 404) return say("deleted");
        say("reconnecting…");
        [wait, rest] = [0, RETRY_MS];
      }
    }
  }

  if (source.live) watch();
  return { element, sync };
}
