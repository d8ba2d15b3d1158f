// Draws each .explorer from the JSON inside it. Text only ever enters the page as text nodes.
"use strict";

// The scales of reports/levels.hpp.
const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
const LIMIT_LEVEL = 16;
const NOT_A_PROBABILITY = 63;
const levelOf = (ratio) => Math.max(1, Math.min(63, LIMIT_LEVEL + Math.ceil(4 * Math.log10(ratio))));
const ratioOf = (level) => 10 ** ((level - LIMIT_LEVEL) / 4);

const GLYPHS = { diverges: "×", inherits: "n", unjudged: "?", missing: "–" };
const MEANINGS = {
  agrees: "agrees",
  diverges: "diverges",
  inherits: "inherits NaN or infinity",
  unjudged: "too noisy to judge",
  missing: "missing",
};
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const make = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const hint = (...children) => make("p", { class: "hint" }, ...children);
const clamp = (value, last) => Math.max(0, Math.min(last, value));
const nameOf = (site) => (site.layer === null ? site.site : `layer ${site.layer}, ${site.site}`);

function figure(value, digits = 3) {
  if (typeof value === "string") return value;
  if (value >= 1e300) return "not finite";
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e4);
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 1);
}

function palette() {
  const style = getComputedStyle(document.documentElement);
  const channels = (name) => style.getPropertyValue(`--${name}`).match(/\w\w/g).map((hex) => parseInt(hex, 16));
  const ramp = (from, to) => {
    const [low, high] = [channels(from), channels(to)];
    return (share) => `rgb(${low.map((start, i) => Math.round(start + (high[i] - start) * Math.min(1, share)))})`;
  };
  const agrees = ramp("agrees-low", "agrees-high");
  const diverges = ramp("diverges-low", "diverges-high");
  const probability = ramp("paper", "blue");
  return {
    ratio(level) {
      if (level === 0) return "transparent";
      return level <= LIMIT_LEVEL ? agrees((level / LIMIT_LEVEL) ** 4) : diverges((level - LIMIT_LEVEL) / 24);
    },
    probability: (level) => (level === NOT_A_PROBABILITY ? diverges(1) : probability(level / 62)),
  };
}

function paint(levels, rows, columns, colourOf, label) {
  const canvas = make("canvas", { width: columns, height: rows, role: "img", "aria-label": label });
  const context = canvas.getContext("2d");
  for (let i = 0; i < levels.length; ++i) {
    context.fillStyle = colourOf(DIGITS.indexOf(levels[i]));
    context.fillRect(i % columns, Math.floor(i / columns), 1, 1);
  }
  return canvas;
}

function headsByTokens(detail, tokens, colours) {
  const { bins, levels } = detail;
  const heads = Math.max(detail.heads, 1);
  const canvas = paint(levels, heads, bins, colours.ratio, "Error by head and token");
  canvas.style.height = `${heads * (heads > 16 ? 7 : 14)}px`;
  const cursor = make("div", { class: "cursor" });
  const readout = make("p", { class: "hint readout", "aria-live": "polite" });
  const cells = make("div", { class: "cells", tabindex: 0, role: "group", "aria-label": "Heads by tokens" }, canvas, cursor);

  let at;
  function point(head, bin) {
    at = [clamp(head, heads - 1), clamp(bin, bins - 1)];
    const [top, left, height, width] = [at[0] / heads, at[1] / bins, 1 / heads, 1 / bins].map((share) => `${100 * share}%`);
    Object.assign(cursor.style, { top, left, height, width });
    const level = DIGITS.indexOf(levels[at[0] * bins + at[1]]);
    const token = tokens[Math.floor((at[1] * tokens.length) / bins)];
    readout.textContent =
      (detail.heads > 0 ? `head ${at[0]}, ` : "") +
      `${bins < tokens.length ? "from " : ""}position ${token.position}, id ${token.id}` +
      (token.text === null ? "" : ` "${token.text}"`) +
      (level === 0 ? ": not judged" : `: ${level === 63 ? "over" : "up to"} ${figure(ratioOf(level), 2)} times the limit`);
  }
  cells.addEventListener("pointermove", (event) => {
    const box = canvas.getBoundingClientRect();
    point(Math.floor(((event.clientY - box.top) / box.height) * heads), Math.floor(((event.clientX - box.left) / box.width) * bins));
  });
  cells.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    point(at[0] + ARROWS[event.key][0], at[1] + ARROWS[event.key][1]);
  });
  const scores = Array.from(levels, (digit) => DIGITS.indexOf(digit));
  const worst = scores.indexOf(scores.reduce((a, b) => Math.max(a, b)));
  point(Math.floor(worst / bins), worst % bins);
  return [hint(detail.heads > 0 ? "Heads run down, and tokens across." : "Tokens run across."), cells, readout];
}

function worstValues(detail) {
  if (detail.worst.length === 0) return [];
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const rows = detail.worst.map((one) =>
    line("td", [one.position, detail.heads > 0 ? one.head : "", one.column, figure(one.expected, 7), figure(one.actual, 7), figure(one.ratio)]),
  );
  const header = line("th", ["position", "head", "column", "expected", "actual", "times the limit"]);
  return [make("table", { class: "list worst" }, make("thead", {}, header), make("tbody", {}, ...rows))];
}

// Any of a layer's attention sites shows its first pictures that differ.
function attention(site, sites, colours) {
  if (!["attn_scores", "attn_probs", "attn_context"].includes(site.site)) return [];
  const pictured = sites.filter((other) => other.layer === site.layer && other.detail?.attention.length > 0);
  const source = pictured.find((other) => other === site) ?? pictured.find((other) => other.status === "diverges") ?? pictured.at(-1);
  if (!source) return [];
  const pairs = source.detail.attention.map((picture) =>
    make("div", { class: "pair" },
      ...["expected", "actual"].map((side) => {
        const label = `head ${picture.head}, ${side}`;
        return make("figure", {}, paint(picture[side], picture.rows, picture.keys, colours.probability, label), make("figcaption", {}, label));
      })),
  );
  return [hint(`Attention from ${source.site}: rows run down, and the keys that they attend to across.`), make("div", { class: "pair" }, ...pairs)];
}

function describe(site, data, depth, colours) {
  const parts = [make(`h${depth}`, {}, `${nameOf(site)}: ${MEANINGS[site.status]}`)];
  if (site.ratio !== null) {
    const sees = site.sensitivity ? ` A relative error of ${figure(site.sensitivity, 1)} would have failed.` : "";
    parts.push(hint(`Worst value: ${figure(site.ratio)} times the limit.${sees}`));
  }
  if (site.detail) parts.push(...headsByTokens(site.detail, data.tokens, colours), ...worstValues(site.detail));
  return [...parts, ...attention(site, data.sites, colours)];
}

function siteMap(sites, colours, select) {
  const layers = [...new Set(sites.map((site) => site.layer).filter((layer) => layer !== null))];
  const outside = (name) => sites.some((site) => site.site === name && site.layer === null);
  const names = [...new Set(sites.map((site) => site.site))];
  const cells = new Map();
  const grid = names.map((name) =>
    (outside(name) ? [null] : layers).map((layer) => sites.find((site) => site.site === name && site.layer === layer)),
  );

  function choose(site, takesFocus) {
    for (const [other, cell] of cells) fill(cell, { "aria-selected": other === site, tabindex: other === site ? 0 : -1 }, []);
    if (takesFocus) cells.get(site).focus();
    select(site);
  }
  function cellOf(site, row, column) {
    if (!site) return make("td", {});
    const label = `${nameOf(site)}: ${MEANINGS[site.status]}`;
    const cell = make("td", { role: "gridcell", "data-site": nameOf(site), "data-status": site.status, "aria-label": label, title: label }, GLYPHS[site.status] ?? "");
    if (site.layer === null) cell.colSpan = Math.max(layers.length, 1);
    if (site.ratio !== null && site.status !== "unjudged") cell.style.background = colours.ratio(levelOf(site.ratio));
    cell.addEventListener("click", () => choose(site, true));
    cell.addEventListener("keydown", (event) => {
      if (!(event.key in ARROWS)) return;
      event.preventDefault();
      const line = grid[clamp(row + ARROWS[event.key][0], grid.length - 1)];
      choose(line[clamp(column + ARROWS[event.key][1], line.length - 1)] ?? line.find(Boolean), true);
    });
    cells.set(site, cell);
    return cell;
  }

  const header = make("tr", {}, make("th", { scope: "row" }, "layer"), ...layers.map((layer) => make("th", { scope: "col" }, layer)));
  const rows = grid.map((line, row) =>
    make("tr", {}, make("th", { scope: "row" }, names[row]), ...line.map((site, column) => cellOf(site, row, column))),
  );
  const closest = sites.reduce((a, b) => (b.ratio > a.ratio ? b : a));
  choose(sites.find((site) => site.status === "diverges") ?? closest, false);
  return make("div", { class: "scroll" }, make("table", { class: "map", role: "grid", "aria-label": "Sites by layer" }, header, ...rows));
}

function legend(sites, colours) {
  const swatch = (ratio, text) => {
    const patch = make("span", { class: "swatch" });
    patch.style.background = colours.ratio(levelOf(ratio));
    return [patch, text];
  };
  const glyphs = Object.keys(GLYPHS).filter((status) => sites.some((site) => site.status === status));
  return hint("Error over its limit:", ...swatch(0.01, "0.01"), ...swatch(1, "1"), ...swatch(2, "2"), ...swatch(1e6, "a million"),
    ...glyphs.map((status) => `     ${GLYPHS[status]} ${MEANINGS[status]}`), "\nClick a site, or move with the arrow keys.");
}

// Points are [layer, value], on a scale of logarithms.
function plot(points, label, marksLimit) {
  const [width, height, left, bottom] = [720, 190, 48, 32];
  const powers = points.map(([, value]) => Math.max(-16, Math.min(12, Math.log10(value))));
  const low = Math.floor(Math.min(...powers, marksLimit ? 0 : Infinity));
  const high = Math.max(low + 1, Math.ceil(Math.max(...powers, marksLimit ? 0 : -Infinity)));
  const x = (i) => left + 12 + (i * (width - left - 28)) / Math.max(points.length - 1, 1);
  const y = (power) => 8 + ((high - power) * (height - bottom - 12)) / (high - low);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (let power = low; power <= high; power += Math.ceil((high - low) / 6)) {
    svg.append(shape("line", { x1: left, x2: width, y1: y(power), y2: y(power) }),
      shape("text", { x: left - 6, y: y(power) + 4, "text-anchor": "end" }, `1e${power}`));
  }
  if (marksLimit) svg.append(shape("line", { class: "limit", x1: left, x2: width, y1: y(0), y2: y(0) }));
  svg.append(shape("polyline", { points: powers.map((power, i) => `${x(i)},${y(power)}`).join(" ") }));
  points.forEach(([layer, value], i) => {
    svg.append(shape("circle", { cx: x(i), cy: y(powers[i]), r: 3 }, shape("title", {}, `layer ${layer}: ${figure(value)}`)));
    if (i % Math.ceil(points.length / 32) === 0) svg.append(shape("text", { x: x(i), y: height - 17, "text-anchor": "middle" }, layer));
  });
  svg.append(shape("text", { x: (left + width) / 2, y: height - 2, "text-anchor": "middle" }, "layer"));
  return [hint(label), svg];
}

// Without an expected run there is no drift, so each layer's worst error stands in.
function byDepth(data, sites, depth) {
  if (data.drift.layers.length > 0) {
    const points = data.drift.layers.map((drift) => [drift.layer, drift.relative]);
    return [make(`h${depth}`, {}, "Drift by depth"), ...plot(points, "The largest relative error of a row of layer_out", false)];
  }
  const worst = new Map();
  for (const site of sites.filter((one) => one.layer !== null && one.ratio !== null)) {
    worst.set(site.layer, Math.max(site.ratio, worst.get(site.layer) ?? 0));
  }
  if (worst.size === 0) return [];
  return [make(`h${depth}`, {}, "Error by depth"), ...plot([...worst], "Each layer's worst error over its limit", true)];
}

function explore(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const sites = data.sites.filter((site) => site.status !== "omitted");
  const depth = Math.min(Number(root.dataset.depth), 6);
  function draw() {
    const colours = palette();
    const detail = make("div", { class: "detail" });
    const map = siteMap(sites, colours, (site) => detail.replaceChildren(...describe(site, data, depth, colours)));
    root.replaceChildren(make(`h${depth}`, {}, "Sites"), map, legend(sites, colours), detail, ...byDepth(data, sites, depth));
  }
  draw();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

document.querySelectorAll(".explorer").forEach(explore);
