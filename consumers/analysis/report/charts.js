"use strict";
const COLOURS = ["#2f6fde", "#e0701a", "#169b72", "#b04bc4", "#d23b4f", "#8a7a12"];
const colourOf = (index) => COLOURS[index % COLOURS.length];
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function short(value) {
  if (value === null) return "none";
  return value && Math.abs(value) < 0.001 ? value.toExponential(1) : compact.format(value);
}

// Children are appended, so a string is always text and never markup.
function element(tag, attributes = {}, ...children) {
  const drawn = tag.startsWith("svg:");
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat(2)) if (child !== null) made.append(child);
  return made;
}

const card = (title, ...children) => element("div", { class: "card" }, element("h3", {}, title), ...children);
const dot = (index) => element("span", { class: "dot", style: `background:${colourOf(index)}` });

function table(head, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", head), rows.map((cells) => row("td", cells)));
}

function ticks(values, smallestGap) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (low === high) high = low + (Math.abs(low) || 1);
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const gap = Math.max(smallestGap, power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5));
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

// Each series is a list of [step, value].
function lineChart(series, names) {
  const points = series.flat();
  if (!points.length) return element("p", {}, "Not recorded.");
  const across = ticks(points.map((point) => point[0]), 1);
  const up = ticks(points.map((point) => point[1]), 0);
  const scale = (marks, from, to) => (value) => from + ((value - marks[0]) / (marks.at(-1) - marks[0])) * (to - from);
  const [x, y] = [scale(across, 46, 348), scale(up, 138, 8)];
  const label = (value, attributes) => element("svg:text", attributes, short(value));
  const lines = series.map((line, index) => [
    element("svg:polyline", {
      points: line.map(([step, value]) => `${x(step)},${y(value)}`).join(" "),
      fill: "none",
      stroke: colourOf(index),
      "stroke-width": 1.6,
    }),
    line.map(([step, value]) =>
      element(
        "svg:circle",
        { cx: x(step), cy: y(value), r: 2.2, fill: line.length > 40 ? "transparent" : colourOf(index) },
        element("svg:title", {}, `${names[index]}, step ${Math.round(step)}: ${short(value)}`),
      ),
    ),
  ]);
  return element(
    "svg:svg",
    { viewBox: "0 0 360 160", role: "img" },
    up.map((mark) => element("svg:line", { x1: 46, x2: 348, y1: y(mark), y2: y(mark) })),
    up.map((mark) => label(mark, { x: 41, y: y(mark) + 4, "text-anchor": "end" })),
    across.map((mark) => label(mark, { x: x(mark), y: 154, "text-anchor": "middle" })),
    lines.flat(),
  );
}

// Each row is [name, whole, coloured part, caption].
function bars(rows, index) {
  if (!rows.length) return element("p", {}, "None.");
  const most = Math.max(...rows.map((row) => row[1])) || 1;
  const cells = rows.map(([name, whole, part, caption]) => {
    const inner = element("div", { style: `width:${(100 * part) / (whole || 1)}%;background:${colourOf(index)}` });
    const bar = element("div", { class: "bar", style: `width:${(100 * whole) / most}%` }, inner);
    return [element("span", {}, name), element("div", {}, bar), element("span", { class: "faint" }, caption)];
  });
  return element("div", { class: "bars" }, cells);
}
