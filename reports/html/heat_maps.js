// A site's heads by tokens, its worst values and its attention.

function paint(levels, rows, columns, colourOf, label) {
  const canvas = make("canvas", { width: columns, height: rows, role: "img", "aria-label": label });
  const context = canvas.getContext("2d");
  for (let i = 0; i < levels.length; ++i) {
    context.fillStyle = colourOf(DIGITS.indexOf(levels[i]));
    context.fillRect(i % columns, Math.floor(i / columns), 1, 1);
  }
  return canvas;
}

// The axes of a map that has the rows of the run along one side.
function axesOfRows({ tokens, run, sequences }) {
  if (tokens.length === 0) return [];
  const positions = tokens.map((token) => token.position);
  if (sequences) return [positionAxis(positions), sequenceAxis(sequences)];
  const countsUp = positions.every((position, i) => position === positions[0] + Math.ceil((i * run.rows) / tokens.length));
  return [countsUp ? countingAxis("position", positions[0], run.rows) : positionAxis(positions)];
}

function headsByTokens(detail, data, colours) {
  const { bins, levels } = detail;
  const heads = Math.max(detail.heads, 1);
  const canvas = paint(levels, heads, bins, colours.ratio, "Error by head and token");
  canvas.style.height = `${Math.max(28, heads * (heads > 16 ? 7 : LABEL_HEIGHT))}px`;

  function readOut(head, bin) {
    const level = DIGITS.indexOf(levels[head * bins + bin]);
    const index = Math.floor((bin * data.tokens.length) / bins);
    const token = data.tokens[index];
    return (
      (detail.heads > 0 ? `head ${head}, ` : "") +
      (bins < data.run.rows ? "from " : "") +
      (data.sequences ? `sequence ${data.sequences[index]}, ` : "") +
      `position ${token.position}, id ${token.id}` +
      (token.text === null ? "" : ` "${token.text}"`) +
      `: ${levelInWords(level)}`
    );
  }
  const scores = Array.from(levels, (digit) => DIGITS.indexOf(digit));
  const worst = scores.indexOf(scores.reduce((a, b) => Math.max(a, b)));
  const start = [Math.floor(worst / bins), worst % bins];
  const [cells, readout] = withCursor(canvas, { label: "Heads by tokens", rows: heads, columns: bins, start, readOut });
  const down = detail.heads > 0 ? [countingAxis("head", 0, heads)] : [];
  return [caption(detail.heads > 0 ? "By head and token" : "By token"), framed(cells, down, axesOfRows(data)), readout];
}

function worstValues(detail, data) {
  if (detail.worst.length === 0) return [];
  const columns = [
    data.sequences && ["sequence", (one) => one.sequence],
    ["position", (one) => one.position],
    detail.heads > 0 && ["head", (one) => one.head],
    ["column", (one) => one.column],
    ["expected", (one) => figure(one.expected, 7)],
    ["actual", (one) => figure(one.actual, 7)],
    ["times the limit", (one) => figure(one.ratio)],
  ].filter(Boolean);
  const rows = detail.worst.map((one) => columns.map(([, valueOf]) => valueOf(one)));
  return [caption("Worst values"), table("worst", columns.map(([title]) => title), rows)];
}

// Any of a layer's attention sites shows its first pictures that differ.
function attention(site, data, colours) {
  if (!["attn_scores", "attn_probs", "attn_context"].includes(site.site)) return [];
  const pictured = data.sites.filter((other) => other.layer === site.layer && other.detail?.attention.length > 0);
  const source = pictured.find((other) => other === site) ?? pictured.find((other) => other.status === "diverges") ?? pictured.at(-1);
  if (!source) return [];
  function sideOf(picture, side) {
    const label = `head ${picture.head}, ${side}`;
    const canvas = paint(picture[side], picture.rows, picture.keys, colours.probability, label);
    // An older verdict does not say how many keys there were.
    const context = picture.context || Math.max(picture.keys, ...data.tokens.map((token) => token.position + 1));
    return make("figure", {}, make("figcaption", {}, label), framed(canvas, axesOfRows(data), [countingAxis("key", 0, context)]));
  }
  const pairs = source.detail.attention.map((picture) => make("div", { class: "pair" }, sideOf(picture, "expected"), sideOf(picture, "actual")));
  return [caption(`Attention, from ${source.site}`), make("div", { class: "attention" }, ...pairs)];
}
