// Helpers that build DOM elements and SVG charts. Text only ever enters the page as text nodes.

const COLOURS = Array.from({ length: 8 }, (_, n) => `var(--c${n})`);
const MARKS = { line: "━", dashed: "╍", dots: "●", ring: "○", band: "▇", bars: "┃" };
const SMALLEST = 1e-4;  // the lowest value on a logarithmic axis
const byId = (id) => document.getElementById(id);
const range = (start, count) => Array.from({ length: count }, (_, n) => start + n);

function make(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "circle", "line", "path", "polygon", "text"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function ticks(low, high, isWhole) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, isWhole ? 1 : 0);
  const first = Math.ceil(low / step);
  return range(first, Math.floor(high / step) - first + 1).map((n) => +(n * step).toPrecision(8));
}

function span(values) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = (high - low || 1) * 0.08;
  return [low - room, high + room];
}

// A series has `points` [[x, y]], a `colour`, optionally a `name` for the legend, and a `kind`: line (the default),
// dashed, dots, ring, band or bars with points [x, low, high], or names with points [x, y, text].
// `frame` gives further points that the axes must cover; with `isFramed` they cover only those.
function chart(title, series, { x, y, sentence, log = false, frame = [], isFramed = false, isWhole = false, isSquare = false }) {
  const lift = (value) => (log ? Math.log10(Math.max(value, SMALLEST)) : value);
  const held = isFramed ? frame : [...series.flatMap((one) => one.points), ...frame];
  const [left, right] = span(held.map((point) => point[0]));
  const [bottom, top] = span(held.flatMap((point) => point.slice(1).map(lift)));
  const box = { left: 68, right: isSquare ? 348 : 392, top: 8, bottom: isSquare ? 262 : 200 };
  const across = (value) => box.left + ((box.right - box.left) * (value - left)) / (right - left);
  const up = (value) => box.bottom - ((box.bottom - box.top) * (lift(value) - bottom)) / (top - bottom);
  const text = (at, content, anchor = "middle", more = {}) => make("text", { x: at[0], y: at[1], "text-anchor": anchor, ...more }, content);

  const picture = make("svg", { viewBox: `0 0 ${box.right + 10} ${box.bottom + 44}`, role: "img", "aria-label": title });
  for (const tick of ticks(bottom, top, log).map((value) => (log ? +(10 ** value).toPrecision(1) : value))) {
    picture.append(make("line", { x1: box.left, x2: box.right, y1: up(tick), y2: up(tick), class: "grid" }));
    picture.append(text([box.left - 5, up(tick) + 4], tick, "end"));
  }
  for (const tick of ticks(left, right, isWhole)) picture.append(text([across(tick), box.bottom + 17], tick));
  picture.append(text([(box.left + box.right) / 2, box.bottom + 38], x, "middle", { class: "axis" }));
  picture.append(text([-(box.top + box.bottom) / 2, 13], y, "middle", { class: "axis", transform: "rotate(-90)" }));

  let outside = 0;
  for (const { points, colour, kind = "line", size = 2.5, width = 2 } of series) {
    const at = (point, column = 1) => `${across(point[0]).toFixed(1)},${up(point[column]).toFixed(1)}`;
    const stroke = (d, thickness) => make("path", { d, class: kind, style: `stroke:${colour};stroke-width:${thickness}` });
    if (kind === "line" || kind === "dashed") picture.append(stroke(points.length ? `M${points.map((point) => at(point)).join("L")}` : "", width));
    if (kind === "dots") {
      const inside = points.filter((point) => point[0] >= left && point[0] <= right && lift(point[1]) >= bottom && lift(point[1]) <= top);
      outside += points.length - inside.length;
      picture.append(stroke(inside.map((point) => `M${at(point)}h0`).join(""), 2 * size));
    }
    if (kind === "bars") picture.append(stroke(points.map((point) => `M${at(point)}L${at(point, 2)}`).join(""), 1.2));
    if (kind === "band") {
      const corners = [...points.map((point) => at(point)), ...points.map((point) => at(point, 2)).reverse()];
      picture.append(make("polygon", { points: corners.join(" "), style: `fill:${colour}`, opacity: 0.18 }));
    }
    for (const point of kind === "ring" ? points : []) {
      picture.append(make("circle", { cx: across(point[0]), cy: up(point[1]), r: 7, class: kind, style: `stroke:${colour}` }));
    }
    for (const point of kind === "names" ? points : []) picture.append(text([across(point[0]), up(point[1]) + (point[1] ? -5 : 14)], point[2]));
  }

  const named = series.filter((one) => one.name && one.points.length);
  const key = named.map((one) => make("span", {}, make("b", { style: `color:${one.colour}` }, MARKS[one.kind ?? "line"]), ` ${one.name}`));
  if (outside) sentence += ` ${outside.toLocaleString("en")} of the dots lie outside the frame.`;
  return make("figure", {}, make("figcaption", {}, title), picture, make("div", { class: "key" }, ...key), make("p", { class: "aside" }, sentence));
}
