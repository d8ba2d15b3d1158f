// Axes whose labels keep their size: a shorter axis has fewer ticks.
//
// An axis is a `title` and a function `ticks(length, roomFor)`. That gives the ticks that fit in
// `length` pixels, each a `label` and the share of the length that it is `at`.

const DIGIT_WIDTH = 7;
const LABEL_HEIGHT = 14;
const LABEL_GAP = 10;

// The first of 1, 2, 5, 10, 20... that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

// For `count` cells that are numbered from `first`.
const countingAxis = (title, first, count) => ({
  title,
  ticks(length, roomFor) {
    const step = roundStep((count * roomFor(first + count - 1)) / length);
    const ticks = [];
    for (let label = Math.ceil(first / step) * step; label < first + count; label += step)
      ticks.push({ label, at: (label - first + 0.5) / count });
    return ticks.length > 0 ? ticks : [{ label: first, at: 0.5 / count }];
  },
});

// Where two of the candidates would collide, the earlier one is kept.
const listedAxis = (title, candidates) => ({
  title,
  ticks(length, roomFor) {
    const kept = [];
    for (const tick of candidates) {
      const isClear = (other) => Math.abs(tick.at - other.at) * length >= (roomFor(tick.label) + roomFor(other.label)) / 2 - 0.01;
      if (kept.every(isClear)) kept.push(tick);
    }
    return kept;
  },
});

const roundness = (number) => [1000, 100, 50, 10, 5].find((step) => number % step === 0) ?? 1;
const roundestFirst = (ticks) => [...ticks].sort((a, b) => roundness(b.label) - roundness(a.label));
const ticksOfCells = (labels) => labels.map((label, i) => ({ label, at: (i + 0.5) / labels.length }));

// For cells with these numbers, which may have gaps.
function numberedAxis(title, numbers) {
  const countsUp = numbers.every((number, i) => number === numbers[0] + i);
  return countsUp ? countingAxis(title, numbers[0], numbers.length) : listedAxis(title, roundestFirst(ticksOfCells(numbers)));
}

// For rows in the order of a run, where positions start again with each sequence.
function positionAxis(positions) {
  const ticks = ticksOfCells(positions);
  const starts = ticks.filter((_, i) => i === 0 || positions[i] < positions[i - 1]);
  const axis = listedAxis("position", [...starts, ...roundestFirst(ticks)]);
  return {
    title: axis.title,
    // Labels that skip rows follow no rule, so they need more room to be read.
    ticks(length, roomFor) {
      const dense = axis.ticks(length, roomFor);
      return dense.length === ticks.length ? dense : axis.ticks(length, (label) => 1.6 * roomFor(label));
    },
  };
}

// A tick where each stretch of one sequence starts, the longest stretches first.
function sequenceAxis(sequences) {
  const starts = sequences.flatMap((sequence, i) => (sequence === sequences[i - 1] ? [] : [i]));
  const ticks = starts.map((start, i) => ({
    label: sequences[start],
    at: (start + 0.5) / sequences.length,
    size: (starts[i + 1] ?? sequences.length) - start,
  }));
  return listedAxis("sequence", ticks.sort((a, b) => b.size - a.size));
}

function drawAxis(axis, isAcross) {
  const line = make("div", { class: "ticks" });
  const roomFor = (label) => (isAcross ? String(label).length * DIGIT_WIDTH + LABEL_GAP : LABEL_HEIGHT);
  new ResizeObserver(([{ contentRect }]) => {
    const length = isAcross ? contentRect.width : contentRect.height;
    if (length === 0) return;
    const ticks = axis.ticks(length, roomFor).sort((a, b) => a.at - b.at);
    line.replaceChildren(...ticks.map((tick) => styled(make("span", {}, tick.label), { [isAcross ? "left" : "top"]: percent(tick.at) })));
  }).observe(line);
  const attributes = { class: `axis ${isAcross ? "across" : "down"}`, "data-axis": axis.title, "aria-hidden": true };
  return make("div", attributes, line, make("div", { class: "title" }, axis.title));
}

// A picture with any axes on its left and below it.
function framed(picture, down, across) {
  const left = make("div", { class: "left" }, ...down.map((axis) => drawAxis(axis, false)));
  const below = make("div", { class: "below" }, ...across.map((axis) => drawAxis(axis, true)));
  return make("div", { class: "frame" }, left, picture, below);
}
