/** @file Image frames, their blur, and the dialog with a row's images, cells and explanation. */

import { ARROW_KEY_OFFSETS, createElement, fetchJson, formatCount, getElement } from "./common.js";

const revealedImages = new Set(); // `image` cells, since several rows can have the same image
let columnNames;
let callbacks; // see `setUpDetail`
let openCard; // undefined while the dialog is closed
let openImageIndex; // among the images of the open card
let explanationController; // aborts the explanation request in progress

/**
 * Return whether a card's images are currently blurred.
 * @param {object} card - An element of `cards` in a response of /rows.
 * @returns {boolean}
 */
export function isBlurred(card) {
  return card.blurred && getElement("blur").checked && !revealedImages.has(card.image);
}

/**
 * Remove the blur from a card's images, wherever they are displayed.
 * @param {object} card
 */
export function revealImage(card) {
  revealedImages.add(card.image);
  updateBlur();
}

/** Add or remove the blur on every image frame. */
export function updateBlur() {
  for (const frame of document.querySelectorAll(".frame")) {
    frame.classList.toggle("blurred", Boolean(frame.card && isBlurred(frame.card)));
  }
}

/**
 * Fill a frame with an image, or with an error message if the image can't be shown.
 * @param {HTMLElement} frame
 * @param {object} card - The card that the image belongs to.
 * @param {string} url
 * @param {string} altText
 */
export function renderImage(frame, card, url, altText) {
  frame.card = card;
  frame.classList.toggle("blurred", isBlurred(card));
  if (!card.prediction) {
    frame.replaceChildren(createImageError(card.error || "No image"));
    return;
  }
  const image = createElement("img", { alt: altText, loading: "lazy" });
  // An image element can't read the server's error message, so the request is repeated.
  image.onerror = () => {
    fetchJson(url).catch((error) => image.replaceWith(createImageError(error.message)));
  };
  image.src = url;
  frame.replaceChildren(image);
}

/** Create the message that replaces an image in its frame. */
function createImageError(message) {
  return createElement("span", { className: "image-error" }, message);
}

/** Return the URL of one of a card's images at full size. */
function buildImageUrl(card, imageIndex) {
  return `rows/${card.row}/images/${imageIndex}`;
}

/**
 * Fill the dialog's list of outputs, and attach its event handlers.
 * @param {object} tableMetadata - The response of /about.
 * @param {object} handlers - They update the URL, which determines what the dialog shows.
 * @param {() => void} handlers.onClose
 * @param {(offset: number) => void} handlers.onMove - Receives -1 or 1.
 * @param {(imageIndex: number) => void} handlers.onSelectImage
 * @param {(row: number) => void} handlers.onFindSimilar
 */
export function setUpDetail(tableMetadata, handlers) {
  columnNames = tableMetadata.columns;
  callbacks = handlers;
  const dialog = getElement("detail");
  const outputSelect = getElement("output");
  const outputOptions = tableMetadata.outputs.map((name) => new Option(name, name));
  outputSelect.append(new Option("the score", ""), ...outputOptions);
  outputSelect.onchange = loadExplanation;
  getElement("detail-close").onclick = callbacks.onClose;
  getElement("detail-previous").onclick = () => callbacks.onMove(-1);
  getElement("detail-next").onclick = () => callbacks.onMove(1);
  getElement("detail-similar").onclick = () => callbacks.onFindSimilar(openCard.row);
  getElement("detail-image").onclick = () => {
    if (!isBlurred(openCard)) return;
    revealImage(openCard);
    loadExplanation();
  };
  dialog.onclose = () => {
    if (openCard && !dialog.open) callbacks.onClose(); // the browser closed it, as for Escape
  };
  dialog.onkeydown = (event) => {
    const offset = ARROW_KEY_OFFSETS[event.key];
    const isBrowserShortcut = event.altKey || event.metaKey; // for back and forward
    if (offset && !isBrowserShortcut && event.target !== outputSelect) callbacks.onMove(offset);
  };
}

/**
 * Show a card in the dialog.
 * @param {object} card
 * @param {number} imageIndex - The image to enlarge. If it is out of range, the first one is.
 * @param {{index: number, count: number}} position - The card's, among the rows of the view.
 */
export async function openDetail(card, imageIndex, position) {
  openCard = card;
  getElement("cells").replaceChildren();
  getElement("detail-position").textContent =
    `${formatCount(position.index + 1)} of ${formatCount(position.count)}`;
  getElement("detail-similar").hidden = !card.prediction;
  getElement("detail-label").hidden = !card.post.label;
  getElement("detail-label").textContent =
    `Labelled “${card.post.label}”, but predicted “${card.prediction}”`;
  renderThumbnails(card);
  selectImage(imageIndex in card.images ? imageIndex : 0);
  const dialog = getElement("detail");
  if (!dialog.open) dialog.showModal();
  const cells = await fetchJson(`rows/${card.row}/cells`).catch(() => []);
  if (card === openCard) renderCells(cells);
}

/**
 * Close the dialog.
 * @returns {number | undefined} The row that it showed, if it was open.
 */
export function closeDetail() {
  const row = openCard?.row;
  openCard = undefined;
  explanationController?.abort();
  getElement("detail").close();
  return row;
}

/** List the open row's non-empty cells with their column names. */
function renderCells(cells) {
  const tableRows = [];
  for (const [columnIndex, cell] of cells.entries()) {
    if (!cell) continue;
    const header = createElement("th", {}, columnNames[columnIndex]);
    tableRows.push(createElement("tr", {}, header, createElement("td", {}, cell)));
  }
  getElement("cells").replaceChildren(...tableRows);
}

/** Show a thumbnail of each of a card's images, if it has several. */
function renderThumbnails(card) {
  const hasThumbnails = card.prediction && card.images.length > 1;
  const container = getElement("detail-images");
  container.hidden = !hasThumbnails;
  container.replaceChildren();
  if (!hasThumbnails) return;
  for (const [imageIndex, name] of card.images.entries()) {
    const frame = createElement("button", { className: "frame", title: name });
    frame.onclick = () => {
      callbacks.onSelectImage(imageIndex);
      selectImage(imageIndex);
    };
    renderImage(frame, card, `${buildImageUrl(card, imageIndex)}/thumbnail`, name);
    container.append(frame);
  }
}

/** Show and explain one of the open card's images. */
function selectImage(imageIndex) {
  const card = openCard;
  openImageIndex = imageIndex;
  const name = card.images[imageIndex] || `Row ${card.row + 1}`;
  const position = card.images.length > 1 ? ` (${imageIndex + 1} of ${card.images.length})` : "";
  getElement("detail-name").textContent = name + position;
  const thumbnails = [...getElement("detail-images").children];
  for (const [thumbnailIndex, thumbnail] of thumbnails.entries()) {
    thumbnail.ariaCurrent = String(thumbnailIndex === imageIndex);
  }
  renderImage(getElement("detail-image"), card, buildImageUrl(card, imageIndex), name);
  loadExplanation();
}

/** Request and show the explanation of the open image, unless it is blurred or has no scores. */
async function loadExplanation() {
  const card = openCard;
  explanationController?.abort();
  const isHidden = !card.prediction || isBlurred(card);
  getElement("explanation").hidden = isHidden;
  if (isHidden) return;

  explanationController = new AbortController();
  const { signal } = explanationController;
  const container = getElement("visualization");
  const statusText = "Computing the explanation. The first one also loads the model.";
  container.replaceChildren(createElement("p", { className: "placeholder" }, statusText));
  try {
    const query = new URLSearchParams({ output: getElement("output").value });
    const url = `${buildImageUrl(card, openImageIndex)}/explanation?${query}`;
    const explanation = await fetchJson(url, { signal });
    const altText = "The regions with the largest attributions, and a heatmap";
    container.replaceChildren(
      createElement("img", { src: explanation.visualization, alt: altText }),
      createElement("p", { className: "muted small" }, describeExplanation(explanation)),
    );
  } catch (error) {
    if (signal.aborted) return;
    container.replaceChildren(createElement("p", { className: "warning" }, error.message));
  }
}

/** Return the caption of an explanation. */
function describeExplanation({ time, concepts, same_model: isSameModel }) {
  const sentences = ["Blue regions increase this output, and orange regions decrease it."];
  if (time !== null) sentences.push(`This is the frame at ${time.toFixed(1)} s.`);
  if (concepts.length > 0) {
    const conceptNames = concepts.map(([name]) => name);
    sentences.push(`Concepts: ${conceptNames.join(", ")}.`);
  }
  if (!isSameModel) {
    sentences.push("This may not be the model that produced the scores: see --model.");
  }
  return sentences.join(" ");
}
