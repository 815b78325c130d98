// What the address holds after its `#`, so that a reload or a link shows the same.

const SETTLE_MS = 500;

export const linkTo = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null))}`;

export class Address extends URLSearchParams {
  #signal;
  #timer;

  constructor(signal) {
    super(location.hash.slice(1));
    this.#signal = signal;
  }

  /** An empty value takes its field away. No step is added to the browser's history. */
  keep(fields) {
    for (const [name, value] of Object.entries(fields)) value ? this.set(name, value) : this.delete(name);
    this.#write();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#write(), SETTLE_MS); // A key that is held down makes more changes than browsers take.
  }

  #write() {
    try {
      if (!this.#signal.aborted) history.replaceState(null, "", `#${this}`);
    } catch {}
  }
}
