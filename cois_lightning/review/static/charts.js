/**
 * @file The charts of the browse screen. When the user selects a range or a bar, a chart calls
 * `onSelect` with one list of `[operator, value]` conditions per axis, such as `[["≥", "0.5"]]`.
 */

import { createElement, formatCount } from "./common.js";

// Lengths are in the units of the SVG view box.
const CHART_WIDTH = 288;
const HISTOGRAM = {
  height: 124,
  plotArea: { x: 0, y: 16, width: CHART_WIDTH, height: 90 },
  titleY: 10,
  tickY: 121,
  barGap: 1,
  minBarHeight: 1.5,
};
const HEATMAP = {
  height: 244,
  plotArea: { x: 24, y: 4, width: CHART_WIDTH - 24, height: 220 },
  xTickY: 240,
  yTickX: 18,
  topTickY: 14,
  yTitleX: 14,
  cellGap: 0.6,
  minOpacity: 0.15,
};
const MIN_COMPACT_TICK = 1e4; // written as 10K

/** Create an SVG element with the given attributes and children. */
function createSvgElement(tagName, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  setAttributes(element, attributes);
  element.append(...children);
  return element;
}

/** Set each of `attributes` on `element`. */
function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

/** Create an empty chart, with `description` as its accessible name. */
function createChart(height, description) {
  const viewBox = `0 0 ${CHART_WIDTH} ${height}`;
  return createSvgElement("svg", { viewBox, role: "img", "aria-label": description });
}

/** Create a text label whose `anchor` ("start", "middle" or "end") is at (`x`, `y`). */
function createLabel(x, y, anchor, text) {
  return createSvgElement("text", { x, y, "text-anchor": anchor }, text);
}

/** Format a number for an axis. */
function formatTick(value) {
  return value.toLocaleString("en", {
    notation: Math.abs(value) >= MIN_COMPACT_TICK ? "compact" : "standard",
    maximumSignificantDigits: 4,
    useGrouping: false,
  });
}

/** Format a bin edge for a filter. 1.125 could have a thousands separator, so it becomes 1.1250. */
function formatEdge(edge) {
  return String(edge).replace(/^-?[1-9]\d{0,2}\.\d{3}$/, "$&0");
}

/**
 * Return the conditions that select a range of bins. The outermost bins are unbounded, so that
 * they include the values on their outer edges.
 * @param {number[]} edges - One more than there are bins.
 * @param {{first: number, last: number}} range - Bin indices, both inclusive.
 * @returns {[string, string][]}
 */
function buildRangeConditions(edges, { first, last }) {
  const binCount = edges.length - 1;
  const conditions = [];
  if (first > 0) conditions.push(["≥", formatEdge(edges[first])]);
  if (last < binCount - 1) conditions.push(["<", formatEdge(edges[last + 1])]);
  return conditions;
}

/** Return the index of the bin at `fraction` of an axis, clamped to the `binCount` bins. */
function findBin(fraction, binCount) {
  const binIndex = Math.floor(fraction * binCount);
  return Math.max(0, Math.min(binCount - 1, binIndex));
}

/** Return the inclusive range between two bin indices, which can be in either order. */
function createRange(startBin, endBin) {
  return { first: Math.min(startBin, endBin), last: Math.max(startBin, endBin) };
}

/**
 * Let the user select a rectangle of bins by dragging across a chart.
 * @param {SVGElement} chart
 * @param {{x: number, y: number, width: number, height: number}} plotArea
 * @param {number} xBinCount
 * @param {number} yBinCount
 * @param {Function} onBrush - Receives the x and the y range, counted from the lower left.
 */
function addBrush(chart, plotArea, xBinCount, yBinCount, onBrush) {
  const surface = createSvgElement("rect", { ...plotArea, class: "surface" });
  const brush = createSvgElement("rect", { class: "brush" });
  const binWidth = plotArea.width / xBinCount;
  const binHeight = plotArea.height / yBinCount;
  let startBins = null; // null while no drag is in progress

  /** Return the x and y indices of the bin under the pointer. */
  function getPointerBins(event) {
    const { left, bottom, width, height } = surface.getBoundingClientRect();
    return {
      x: findBin((event.clientX - left) / width, xBinCount),
      y: findBin((bottom - event.clientY) / height, yBinCount),
    };
  }

  /** Return the x and y ranges from the start of the drag to the pointer. */
  function getDragRanges(event) {
    const endBins = getPointerBins(event);
    return [createRange(startBins.x, endBins.x), createRange(startBins.y, endBins.y)];
  }

  /** Resize the highlighted rectangle to the drag in progress. */
  function updateBrush(event) {
    if (!startBins) return;
    const [xRange, yRange] = getDragRanges(event);
    setAttributes(brush, {
      x: plotArea.x + xRange.first * binWidth,
      y: plotArea.y + (yBinCount - yRange.last - 1) * binHeight,
      width: (xRange.last - xRange.first + 1) * binWidth,
      height: (yRange.last - yRange.first + 1) * binHeight,
    });
  }

  surface.onpointerdown = (event) => {
    startBins = getPointerBins(event);
    surface.setPointerCapture(event.pointerId);
    updateBrush(event);
  };
  surface.onpointermove = updateBrush;
  surface.onpointerup = (event) => {
    if (startBins) onBrush(...getDragRanges(event));
    startBins = null;
  };
  chart.append(brush, surface);
}

/**
 * Create a histogram of a numeric column, or a bar chart of a text column.
 * @param {object} distribution - The result of `compute_distribution` on the server.
 * @param {Function} onSelect - Receives the conditions on the column.
 * @returns {Element}
 */
export function createDistributionChart(distribution, onSelect) {
  if (distribution.edges) return createHistogram(distribution, onSelect);
  return createBarChart(distribution, onSelect);
}

/** Create a histogram of all rows, overlaid with that of the selected rows. */
function createHistogram({ edges, all, selected }, onSelect) {
  const { plotArea, titleY, tickY, barGap, minBarHeight } = HISTOGRAM;
  const binCount = all.length;
  const binWidth = plotArea.width / binCount;
  const maxCount = Math.max(1, ...all);
  const chart = createChart(HISTOGRAM.height, "Histogram");
  for (const [className, counts] of Object.entries({ all, selected })) {
    for (const [binIndex, rowCount] of counts.entries()) {
      const scaledHeight = (rowCount / maxCount) * plotArea.height;
      const height = rowCount === 0 ? 0 : Math.max(minBarHeight, scaledHeight);
      const bar = createSvgElement("rect", {
        class: className,
        x: binIndex * binWidth + barGap / 2,
        y: plotArea.y + plotArea.height - height,
        width: binWidth - barGap,
        height,
      });
      chart.append(bar);
    }
  }
  const middleIndex = Math.floor(binCount / 2);
  const middleTick = middleIndex > 0 ? formatTick(edges[middleIndex]) : "";
  chart.append(
    createLabel(0, titleY, "start", `largest bin: ${formatCount(maxCount)} rows`),
    createLabel(0, tickY, "start", formatTick(edges[0])),
    createLabel(middleIndex * binWidth, tickY, "middle", middleTick),
    createLabel(CHART_WIDTH, tickY, "end", formatTick(edges.at(-1))),
  );
  addBrush(chart, plotArea, binCount, 1, (range) => onSelect(buildRangeConditions(edges, range)));
  return chart;
}

/** Create a horizontal bar for each frequent value. Clicking a bar selects its value. */
function createBarChart({ texts, omitted_count: omittedCount, all, selected }, onSelect) {
  const maxCount = Math.max(...all);

  /** Create a bar segment whose length is proportional to `rowCount`. */
  function createSegment(className, rowCount) {
    const segment = createElement("i", { className });
    segment.style.width = `${(100 * rowCount) / maxCount}%`;
    return segment;
  }

  const chart = createElement("div");
  for (const [index, text] of texts.entries()) {
    const segments = [createSegment("all", all[index]), createSegment("selected", selected[index])];
    const button = createElement(
      "button",
      { className: "bar", title: text },
      createElement("span", { className: text ? "" : "muted" }, text || "(empty)"),
      createElement("div", {}, ...segments),
      createElement("span", { className: "muted" }, formatCount(selected[index])),
    );
    button.onclick = () => onSelect([["is", text]]);
    chart.append(button);
  }
  if (omittedCount > 0) {
    const footer = `and ${formatCount(omittedCount)} more`;
    chart.append(createElement("p", { className: "muted small" }, footer));
  }
  return chart;
}

/**
 * Create a heatmap of valence against arousal.
 * @param {object} histogram - The result of `compute_valence_arousal_histogram` on the server.
 * @param {Function} onSelect - Receives the conditions on valence, and those on arousal.
 * @returns {SVGElement}
 */
export function createValenceArousalChart({ x: xEdges, y: yEdges, all, selected }, onSelect) {
  const { plotArea, cellGap, minOpacity } = HEATMAP;
  const xBinCount = xEdges.length - 1;
  const yBinCount = yEdges.length - 1;
  const binWidth = plotArea.width / xBinCount;
  const binHeight = plotArea.height / yBinCount;
  const bottom = plotArea.y + plotArea.height;
  const maxCount = Math.max(...all);
  const chart = createChart(HEATMAP.height, "Valence against arousal");
  chart.append(createSvgElement("rect", { ...plotArea, class: "plot-background" }));
  for (const [binIndex, totalCount] of all.entries()) {
    if (totalCount === 0) continue;
    const xIndex = binIndex % xBinCount;
    const yIndex = Math.floor(binIndex / xBinCount);
    const isSelected = selected[binIndex] > 0;
    const rowCount = isSelected ? selected[binIndex] : totalCount;
    const cell = createSvgElement("rect", {
      class: isSelected ? "selected" : "all",
      x: plotArea.x + xIndex * binWidth,
      y: bottom - (yIndex + 1) * binHeight,
      width: binWidth - cellGap,
      height: binHeight - cellGap,
      opacity: minOpacity + (1 - minOpacity) * Math.sqrt(rowCount / maxCount),
    });
    chart.append(cell);
  }
  chart.append(...createHeatmapAxes(xEdges, yEdges));
  addBrush(chart, plotArea, xBinCount, yBinCount, (xRange, yRange) => {
    onSelect(buildRangeConditions(xEdges, xRange), buildRangeConditions(yEdges, yRange));
  });
  return chart;
}

/** Create the heatmap's center lines, tick labels and axis titles. */
function createHeatmapAxes(xEdges, yEdges) {
  const { plotArea, xTickY, yTickX, topTickY, yTitleX } = HEATMAP;
  const centerX = plotArea.x + plotArea.width / 2;
  const centerY = plotArea.y + plotArea.height / 2;
  const bottom = plotArea.y + plotArea.height;
  const verticalLine = `M${centerX} ${plotArea.y}V${bottom}`;
  const horizontalLine = `M${plotArea.x} ${centerY}H${CHART_WIDTH}`;
  const yTitle = createLabel(0, 0, "middle", "arousal");
  yTitle.setAttribute("transform", `translate(${yTitleX} ${centerY}) rotate(-90)`);
  return [
    createSvgElement("path", { class: "axis", d: verticalLine + horizontalLine }),
    createLabel(plotArea.x, xTickY, "start", formatTick(xEdges[0])),
    createLabel(centerX, xTickY, "middle", "valence (score)"),
    createLabel(CHART_WIDTH, xTickY, "end", formatTick(xEdges.at(-1))),
    createLabel(yTickX, bottom, "end", formatTick(yEdges[0])),
    createLabel(yTickX, topTickY, "end", formatTick(yEdges.at(-1))),
    yTitle,
  ];
}
