// A wrong site's error over an image's patches, or along a clip's frames.

const MOST_EXTRA_ROWS = 5; // a class token and registers, which come before the patches

// A verdict does not hold the image's shape, so patches that make no square stay in one line.
function gridOf(finding) {
  const count = finding.levels.length;
  const side = Math.floor(Math.sqrt(count));
  const extra = count - side * side;
  const isSquare = finding.axes[0] === "image" && side > 1 && extra <= MOST_EXTRA_ROWS;
  return isSquare ? { rows: side, columns: side, extra } : { rows: 1, columns: count, extra: 0 };
}

function patchesView(site, findings, colours) {
  const finding = findingAt(site, findings);
  if (!finding?.levels) return [];
  const noun = finding.axes.at(-2);
  const { rows, columns, extra } = gridOf(finding);
  const inWords = (place) => `${noun} ${place}: ${levelInWords(DIGITS.indexOf(finding.levels[place]))}`;
  const title = `By ${noun}` + (finding.axes.length > 2 ? `, in ${finding.axes[0]} ${finding.index[0]}` : "");

  const canvas = paint(finding.levels.slice(extra), rows, columns, colours.ratio, title);
  if (rows === 1) canvas.style.height = "28px";
  const worst = Math.max(0, finding.index.at(-2) - extra);
  const start = [Math.floor(worst / columns), worst % columns];
  const readOut = (row, column) => inWords(extra + row * columns + column);
  const [cells, readout] = withCursor(canvas, { label: title, rows, columns, start, readOut });
  const picture = rows === 1
    ? framed(cells, [], [countingAxis(noun, 0, columns)])
    : make("div", { class: "patches" }, framed(cells, [countingAxis("row", 0, rows)], [countingAxis("column", 0, columns)]));
  const before = Array.from({ length: extra }, (_, place) => hint(`Before the image, ${inWords(place)}`));
  return [caption(title), picture, readout, ...before];
}
