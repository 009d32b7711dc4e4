/** @file Load and prefetch the images of the sample's items. */

import { createElement, fetchJson, withTimeout } from "./common.js";

const LOAD_TIMEOUT_MS = 60_000; // a long video is slow to decode
const itemCache = new Map(); // item index -> promise of { images, unreadableCount }

/** Request an item's images, and wait until all of them are decoded. */
async function fetchItem(itemIndex) {
  const item = await fetchJson(`sample/${itemIndex}`);
  const images = item.images.map((imageIndex) => {
    const src = `sample/${itemIndex}/images/${imageIndex}`;
    return createElement("img", { src, alt: "An image to label" });
  });
  try {
    await Promise.all(images.map((image) => image.decode()));
  } catch {
    await fetchJson(`sample/${itemIndex}`); // throws if the cause is that the server has stopped
    const subject = images.length > 1 ? "An image of this post" : "This image";
    throw new Error(
      `${subject} can't be shown, so it can't be labelled. It may have been moved since it was ` +
        "scored. You can skip it and return later.",
    );
  }
  return { images, unreadableCount: item.unreadable };
}

/**
 * Load an item, or return it from the cache. A failed item is fetched again on the next call.
 * @param {number} itemIndex - The item's index in the sample.
 * @returns {Promise<{images: HTMLImageElement[], unreadableCount: number}>}
 */
export function loadItem(itemIndex) {
  if (!itemCache.has(itemIndex)) {
    const promise = withTimeout(fetchItem(itemIndex), LOAD_TIMEOUT_MS);
    promise.catch(() => {
      if (itemCache.get(itemIndex) === promise) itemCache.delete(itemIndex);
    });
    itemCache.set(itemIndex, promise);
  }
  return itemCache.get(itemIndex);
}

/**
 * Start loading some items, and evict all others from the cache.
 * @param {number[]} itemIndices
 */
export function prefetchItems(itemIndices) {
  for (const itemIndex of itemCache.keys()) {
    if (!itemIndices.includes(itemIndex)) itemCache.delete(itemIndex);
  }
  for (const itemIndex of itemIndices) loadItem(itemIndex);
}
