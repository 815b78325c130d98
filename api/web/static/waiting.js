// Waiting: for time, for the pointer, and for what a part of the page is to show.

import { button, failure, fill, state } from "./dom.js";

const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 15_000;
const LONGEST_PRESS_MS = 5000;

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** Whether the server, or a proxy in front of it, may well answer next time. */
export const isTransient = (error) => error.status === 0 || [502, 503, 504].includes(error.status);

let press = Promise.resolve();
addEventListener("pointerdown", () => {
  press = new Promise((end) => {
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => setTimeout(end), { once: true, capture: true });
    setTimeout(end, LONGEST_PRESS_MS);
  });
}, true);

/** A click is lost if its target is replaced, or moves, between the press and the release. So news waits for this. */
export const pointerReleased = () => press;

/** Gives the same elements again while its arguments are equal, so that what has been unfolded stays so. */
export function unlessSame(make) {
  let key, made;
  return (...given) => (key === (key = JSON.stringify(given)) ? made : (made = make(...given)));
}

/** Each call tells whether its arguments differ from those of the last. */
export function changeDetector() {
  let last = [];
  return (...now) => {
    const changed = now.some((each, at) => each !== last[at]);
    last = now;
    return changed;
  };
}

/** Each call aborts the signal that the last one gave, and gives a new one, which `within` aborts too. */
export function restartable(within) {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return AbortSignal.any([current.signal, within]);
  };
}

const loads = new WeakMap();

/**
 * Shows `waiting`, then what `work(signal)` gives or its error. With no `waiting`, what is there stays meanwhile.
 * The work is cancelled by `within`, and by a later call on the same element.
 */
export async function load(element, within, waiting, work, retryIn = FIRST_RETRY_MS) {
  loads.get(element)?.abort();
  const own = new AbortController(), signal = AbortSignal.any([own.signal, within]);
  loads.set(element, own);
  if (waiting) fill(element, state(waiting));
  const content = await work(signal).catch((error) => {
    const retry = () => signal.aborted || load(element, within, null, work, Math.min(2 * retryIn, LAST_RETRY_MS));
    if (isTransient(error)) setTimeout(retry, retryIn);
    return state(failure(error), button("Try again", () => load(element, within, "Loading…", work)));
  });
  await pointerReleased();
  if (!signal.aborted) fill(element, content);
}
