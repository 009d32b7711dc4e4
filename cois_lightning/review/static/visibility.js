/** @file Block input until the rater has had time to see all of an item's images. */

const MIN_VISIBLE_MS = 300;
const MIN_VISIBLE_FRACTION = 0.5;

/** A gate that opens once each watched element has been on screen for `MIN_VISIBLE_MS`. */
export class VisibilityGate {
  #onChange;
  #elements = [];
  #pendingElements = new Set();
  #timers = new Map();
  #observer;
  #openTime = Infinity;

  /** @param {() => void} onChange - Called when the gate opens or closes. */
  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.restart());
  }

  /** Close the gate until the same elements have been visible again. */
  restart() {
    this.watch(this.#elements);
  }

  /**
   * Return whether the gate was open at an event's time. An event that was queued before the gate
   * opened doesn't count, however late it is handled.
   * @param {number} timeStamp - In the clock of `performance.now()`.
   * @returns {boolean}
   */
  isOpenAt(timeStamp) {
    return timeStamp >= this.#openTime;
  }

  /**
   * Close the gate until `elements` have been visible. With none, it stays closed.
   * @param {Element[]} elements
   */
  watch(elements) {
    this.#observer?.disconnect();
    for (const timer of this.#timers.values()) clearTimeout(timer);
    this.#timers.clear();
    this.#elements = elements;
    this.#pendingElements = new Set(elements);
    this.#openTime = Infinity;
    this.#onChange();
    if (document.hidden) return;
    // The observer reports after a frame is rendered, so a timer never starts before the paint.
    const observer = new IntersectionObserver(
      (entries) => {
        if (observer !== this.#observer) return;
        for (const entry of entries) this.#updateTimer(entry);
      },
      { threshold: MIN_VISIBLE_FRACTION },
    );
    this.#observer = observer;
    for (const element of elements) observer.observe(element);
  }

  /** Start an element's timer when it enters the viewport, and cancel it when it leaves. */
  #updateTimer({ target, intersectionRatio }) {
    clearTimeout(this.#timers.get(target));
    if (intersectionRatio < MIN_VISIBLE_FRACTION || !this.#pendingElements.has(target)) return;
    const timer = setTimeout(() => this.#markVisible(target), MIN_VISIBLE_MS);
    this.#timers.set(target, timer);
  }

  /** Record that `element` has been seen, and open the gate if it was the last one. */
  #markVisible(element) {
    this.#pendingElements.delete(element);
    if (this.#pendingElements.size > 0) return;
    this.#openTime = performance.now();
    this.#onChange();
  }
}
