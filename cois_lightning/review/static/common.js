/** @file Helpers for both screens. User data enters a page only as text nodes, never as HTML. */

const HTTP_BAD_REQUEST = 400;
const HTTP_FORBIDDEN = 403;

/** The change of index that each horizontal arrow key causes. */
export const ARROW_KEY_OFFSETS = { ArrowLeft: -1, ArrowRight: 1 };

/**
 * Return the element with the given id.
 * @param {string} id
 * @returns {HTMLElement}
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Format a count with thousands separators.
 * @param {number} count
 * @returns {string}
 */
export function formatCount(count) {
  return count.toLocaleString("en");
}

/**
 * Create an HTML element.
 * @param {string} tagName
 * @param {object} properties - DOM properties to assign, such as `className` or `onclick`.
 * @param {...*} children - Nodes or strings. Falsy values are omitted.
 * @returns {HTMLElement}
 */
export function createElement(tagName, properties = {}, ...children) {
  const element = document.createElement(tagName);
  Object.assign(element, properties);
  element.append(...children.filter(Boolean));
  return element;
}

/**
 * Show a warning in a banner, or hide the banner if `message` is empty.
 * @param {string} message
 * @param {HTMLElement} [banner] - Defaults to the page's main banner.
 */
export function showWarning(message, banner = getElement("message")) {
  banner.textContent = message;
  banner.hidden = !message;
}

/** Hide the page's main banner. */
export function clearWarning() {
  showWarning("");
}

/** Create an `Error` that callers can recognize by its `name`. */
function createError(name, message) {
  const error = new Error(message);
  error.name = name;
  return error;
}

/**
 * Settle as `promise` does, or reject with a "TimeoutError" after `timeoutMs`.
 * @template T
 * @param {Promise<T>} promise
 * @param {number} timeoutMs
 * @returns {Promise<T>}
 */
export function withTimeout(promise, timeoutMs) {
  return new Promise((resolve, reject) => {
    const message = "cois review isn't responding. Check its terminal, and try again.";
    const timer = setTimeout(() => reject(createError("TimeoutError", message)), timeoutMs);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/**
 * Send a request to the server, and return the JSON body of its response.
 * @param {string} url - Relative to the page, so that it includes the token.
 * @param {RequestInit} [options]
 * @returns {Promise<any>}
 * @throws {Error} With a message for the user. Its name is "RejectionError" for status 400.
 */
export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => null);
  // A restarted server has a new token, and responds with 403.
  if (!response || response.status === HTTP_FORBIDDEN) {
    throw new Error(
      "cois review has stopped. Restart it, and open the URL that it prints. " +
        "Earlier answers are saved.",
    );
  }
  if (response.ok) return response.json();
  if (response.status === HTTP_BAD_REQUEST) {
    const body = await response.json();
    throw createError("RejectionError", body.error);
  }
  throw new Error("The request failed. See the error in the terminal that runs cois review.");
}
