/** @file The export links, and the checked rows, which a tab keeps across views and reloads. */

import { createElement, formatCount, getElement, showWarning } from "./common.js";

const MAX_CHECKED_ROWS = 5000; // their indices must fit in the export's URL
const STORAGE_KEY = `checked rows ${location.pathname}`; // the path has the server's token
const FORMATS_BY_LINK_ID = { export: "csv", "export-json": "jsonl" };

let checkedRows = new Set(JSON.parse(sessionStorage.getItem(STORAGE_KEY))); // in order of checking
let lastClickedRow;

/** Attach the event handlers of the export controls. */
export function setUpExport() {
  getElement("export-limit").oninput = renderExportControls;
  getElement("clear-checked").onclick = () => {
    setCheckedRows(new Set());
    getElement("count").focus();
  };
}

/**
 * Create the checkbox of a card. With Shift, it also sets those from the last clicked card on.
 * @param {object} card
 * @param {object[]} cards - The cards of its page.
 * @returns {HTMLElement}
 */
export function createCheckbox(card, cards) {
  const checkbox = createElement("input", {
    type: "checkbox",
    value: card.row,
    ariaLabel: `Select row ${card.row + 1} for export`,
  });
  checkbox.onclick = (event) => {
    const pageRows = cards.map(({ row }) => row);
    const hasRange = event.shiftKey && pageRows.includes(lastClickedRow);
    const anchorIndex = pageRows.indexOf(hasRange ? lastClickedRow : card.row);
    const cardIndex = pageRows.indexOf(card.row);
    const start = Math.min(anchorIndex, cardIndex);
    const range = new Set(pageRows.slice(start, Math.max(anchorIndex, cardIndex) + 1));
    lastClickedRow = card.row;
    setCheckedRows(checkbox.checked ? checkedRows.union(range) : checkedRows.difference(range));
  };
  return createElement("label", { className: "card-checkbox" }, checkbox);
}

/** Store `rows` as the checked rows, unless there are too many, and update the controls. */
function setCheckedRows(rows) {
  if (rows.size > MAX_CHECKED_ROWS) {
    const limitText = formatCount(MAX_CHECKED_ROWS);
    showWarning(`At most ${limitText} rows can be selected. Use a filter to export more.`);
  } else {
    checkedRows = rows;
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...rows]));
  }
  renderExportControls();
}

/** Update the checkboxes, and point the links at the checked rows or else at the current view. */
export function renderExportControls() {
  for (const checkbox of document.querySelectorAll(".card-checkbox input")) {
    checkbox.checked = checkedRows.has(Number(checkbox.value));
  }
  const hasCheckedRows = checkedRows.size > 0;
  const countText = `${formatCount(checkedRows.size)} selected`;
  getElement("clear-checked").hidden = !hasCheckedRows;
  getElement("clear-checked").textContent = countText;
  getElement("export-view").hidden = hasCheckedRows;
  getElement("export-checked").hidden = !hasCheckedRows;
  getElement("export-checked").textContent = `Export ${countText} as`;

  const limitInput = getElement("export-limit");
  const query = new URLSearchParams(hasCheckedRows ? "" : location.search);
  if (hasCheckedRows) query.set("rows", [...checkedRows].join("."));
  else if (limitInput.value) query.set("limit", limitInput.valueAsNumber);
  for (const [id, format] of Object.entries(FORMATS_BY_LINK_ID)) {
    query.set("format", format);
    const link = getElement(id);
    link.href = `export?${query}`;
    link.onclick = () => hasCheckedRows || limitInput.reportValidity();
  }
}
