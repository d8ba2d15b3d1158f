// Makes the page's elements and words. Text only ever enters the page as text nodes.
"use strict";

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
const caption = (text) => make("p", { class: "caption" }, text);
const clamp = (value, last) => Math.max(0, Math.min(last, value));
const percent = (share) => `${100 * share}%`;
const nameOf = (site) => (site.layer === null ? site.site : `layer ${site.layer}, ${site.site}`);

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

function table(kind, header, rows) {
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const body = make("tbody", {}, ...rows.map((row) => line("td", row)));
  return make("div", { class: "scroll" }, make("table", { class: `list ${kind}` }, make("thead", {}, line("th", header)), body));
}

function figure(value, digits = 3) {
  if (typeof value === "string") return value;
  if (value >= 1e300) return "not finite";
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e4);
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 1);
}

// Gives a picture a cursor, which the pointer and the arrow keys move, and a line that reads its cell out.
function withCursor(picture, { label, rows, columns, start, readOut }) {
  const cursor = make("div", { class: "cursor" });
  const readout = make("p", { class: "hint readout", "aria-live": "polite" });
  const cells = make("div", { class: "cells", tabindex: 0, role: "group", "aria-label": label }, picture, cursor);
  let at;
  function point(row, column) {
    at = [clamp(row, rows - 1), clamp(column, columns - 1)];
    const [top, left, height, width] = [at[0] / rows, at[1] / columns, 1 / rows, 1 / columns].map(percent);
    styled(cursor, { top, left, height, width });
    readout.textContent = readOut(...at);
  }
  cells.addEventListener("pointermove", (event) => {
    const box = cells.getBoundingClientRect();
    point(Math.floor(((event.clientY - box.top) / box.height) * rows), Math.floor(((event.clientX - box.left) / box.width) * columns));
  });
  cells.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    point(at[0] + ARROWS[event.key][0], at[1] + ARROWS[event.key][1]);
  });
  point(...start);
  return [cells, readout];
}
