// Elements and charts. Text only ever enters the page as text nodes.

const COLOURS = ["#0b62a4", "#c4570a", "#1b7f4b", "#8a3fa8", "#b0234a", "#6b6b00", "#00808a", "#555555"];
const byId = (id) => document.getElementById(id);

function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "circle", "line", "polyline", "polygon", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function ticks(low, high, whole) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, whole ? 1 : 0), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => +((first + n) * step).toPrecision(8));
}

// A series has `points` [[x, y]], a `colour`, perhaps a `name`, and a `kind`: line (the default), dots, ring, or band,
// whose points are [x, low, high]. `frame` gives more points for the axes to hold.
function chart(title, series, { x = "", log = false, frame = [] } = {}) {
  const lift = (y) => (log ? Math.log10(Math.max(y, 1e-4)) : y), all = [...series.flatMap((s) => s.points), ...frame];
  const span = (values) => {
    const low = Math.min(...values), high = Math.max(...values), room = (high - low || 1) * 0.05;
    return [low - room, high + room];
  };
  const [left, right] = span(all.map((p) => p[0])), [bottom, top] = span(all.flatMap((p) => p.slice(1).map(lift)));
  const across = (v) => 46 + (346 * (v - left)) / (right - left), up = (v) => 190 - (184 * (lift(v) - bottom)) / (top - bottom);
  const picture = make("svg", { viewBox: `0 0 400 ${x ? 228 : 196}`, role: "img", "aria-label": title });
  if (x) {
    for (const tick of ticks(bottom, top, log).map((t) => (log ? +(10 ** t).toPrecision(1) : t))) {
      picture.append(make("line", { x1: 46, x2: 392, y1: up(tick), y2: up(tick), stroke: "#e2e2e2" }));
      picture.append(make("text", { x: 41, y: up(tick) + 4, "text-anchor": "end" }, tick));
    }
    for (const tick of ticks(left, right, true)) picture.append(make("text", { x: across(tick), y: 205, "text-anchor": "middle" }, tick));
    picture.append(make("text", { x: 219, y: 222, "text-anchor": "middle" }, x));
  }
  for (const { points, colour, kind = "line", size = 2.5, width = 2 } of series) {
    const path = (column, list = points) => list.map((p) => `${across(p[0])},${up(p[column])}`).join(" ");
    if (kind === "line") picture.append(make("polyline", { points: path(1), fill: "none", stroke: colour, "stroke-width": width }));
    if (kind === "band") picture.append(make("polygon", { points: `${path(1)} ${path(2, [...points].reverse())}`, fill: colour, opacity: 0.15 }));
    const look = kind === "ring" ? { r: 7, fill: "none", stroke: colour, "stroke-width": 2.5 } : { r: size, fill: colour, opacity: 0.7 };
    if (kind === "dots" || kind === "ring") for (const p of points) picture.append(make("circle", { cx: across(p[0]), cy: up(p[1]), ...look }));
  }
  const named = series.filter((s) => s.name).slice(0, 12);
  const legend = named.map((s) => make("span", { style: `color:${s.colour}` }, `${s.kind === "ring" ? "○" : "●"} ${s.name}`));
  return make("figure", {}, make("figcaption", {}, title), picture, make("div", { class: "legend" }, ...legend));
}
