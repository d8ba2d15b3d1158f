// For wrong-keys: the keys that rows were meant to attend to, beside those that they read.

// Each kind has a glyph here, and a pattern and a colour in page.css.
const KEY_KINDS = {
  right: { glyph: "", meaning: "meant and read" },
  missing: { glyph: "–", meaning: "meant, but not read" },
  zeroed: { glyph: "0", meaning: "read as zeros" },
  position: { glyph: "P", meaning: "from a position that is not meant" },
  sequence: { glyph: "S", meaning: "from another sequence" },
  layer: { glyph: "L", meaning: "from another layer" },
  repeated: { glyph: "R", meaning: "read more than once" },
};
const MOST_KEY_COLUMNS = 48; // so that one key has room for its glyph
const KEY_ROW_HEIGHT = 16;

// The positions at which one of the runs starts or has just ended, in order.
const edgesOf = (runs) => [...new Set(runs.flatMap((run) => [run.first, run.last + 1]))].sort((a, b) => a - b);

// The kinds of key that a row has at one position, on each side.
function kindsAt(row, position) {
  const covers = (run) => run.first <= position && position <= run.last;
  const [meant, read] = [row.meant.filter(covers), row.read.filter(covers)];
  const isSame = (a) => (b) => a.sequence === b.sequence && a.layer === b.layer;
  function kindOfRead(run) {
    if (run.zeroed) return "zeroed";
    if (meant.some(isSame(run))) return read.filter((other) => !other.zeroed).filter(isSame(run)).length > 1 ? "repeated" : "right";
    if (run.layer !== null) return "layer";
    return run.sequence === row.sequence ? "position" : "sequence";
  }
  const kindOfMeant = (run) => (read.filter((other) => !other.zeroed).some(isSame(run)) ? "right" : "missing");
  return { meant: [...new Set(meant.map(kindOfMeant))], read: [...new Set(read.map(kindOfRead))].sort() };
}

// A row's stretches of positions, each from `begin` to before `end`, with the same kinds throughout.
function stretchesOf(row, side) {
  const edges = edgesOf([...row.meant, ...row.read]);
  const stretches = [];
  edges.slice(0, -1).forEach((begin, i) => {
    const kinds = kindsAt(row, begin)[side];
    if (String(stretches.at(-1)?.kinds) !== String(kinds)) stretches.push({ begin, kinds });
    stretches.at(-1).end = edges[i + 1];
  });
  return stretches;
}

// One wrong key among thousands would be too thin to see, so the long stretches between edges are
// shortened, all to the same length.
function keyScale(rows) {
  const edges = edgesOf([{ first: 0, last: 0 }, ...rows.flatMap((row) => [...row.meant, ...row.read])]);
  const lengths = edges.slice(1).map((edge, i) => edge - edges[i]);
  const columnsWith = (longest) => lengths.reduce((sum, length) => sum + Math.min(length, longest), 0);
  let longest = MOST_KEY_COLUMNS;
  while (longest > 3 && columnsWith(longest) > MOST_KEY_COLUMNS) --longest;

  const columns = columnsWith(longest);
  const shares = new Map([[edges.at(-1), 1]]); // by edge
  const [ticks, cuts, ticksAtCuts] = [[], [], []];
  let column = 0;
  lengths.forEach((length, i) => {
    const tickAt = (label, offset) => ({ label, at: (column + offset + 0.5) / columns });
    shares.set(edges[i], column / columns);
    if (length > longest) {
      cuts.push((column + longest / 2) / columns);
      ticksAtCuts.push(tickAt(edges[i + 1], longest), tickAt(edges[i] - 1, -1));
    } else {
      for (let key = 0; key < length; ++key) ticks.push(tickAt(edges[i] + key, key));
    }
    column += Math.min(length, longest);
  });
  const listed = [...ticksAtCuts.filter((tick) => tick.at > 0 && tick.at < 1), ...roundestFirst(ticks)];
  const axis = cuts.length > 0 ? listedAxis("position of the key", listed) : countingAxis("position of the key", edges[0], columns);
  return { shareAt: (edge) => shares.get(edge), cuts, axis };
}

const keyMark = (kind) => make("span", { class: "key", "data-kind": kind }, make("b", {}, KEY_KINDS[kind].glyph));

// Where a row has several kinds at one position, they share its height.
function keyPicture(rows, side, scale) {
  const lines = rows.map((row) => {
    const stretches = stretchesOf(row, side).filter(({ kinds }) => kinds.length > 0).map(({ begin, end, kinds }) => {
      const place = { left: percent(scale.shareAt(begin)), width: percent(scale.shareAt(end) - scale.shareAt(begin)) };
      return styled(make("span", { class: "stretch", "data-first": begin, "data-last": end - 1 }, ...kinds.map(keyMark)), place);
    });
    return styled(make("div", { class: "line" }, ...stretches), { height: `${KEY_ROW_HEIGHT}px` });
  });
  const cuts = scale.cuts.map((at) => styled(make("span", { class: "cut" }), { left: percent(at) }));
  return make("div", { class: "key-rows", "data-side": side }, ...lines, ...cuts);
}

function keysInWords(row) {
  const words = (run) =>
    (run.first === run.last ? run.first : `${run.first}-${run.last}`) +
    (run.sequence === row.sequence ? "" : ` of sequence ${run.sequence}`) +
    (run.layer === null ? "" : ` of layer ${run.layer}`) +
    (run.zeroed ? " as zeros" : "");
  const listed = (runs) => runs.map(words).join(", ") || "none";
  return `sequence ${row.sequence}, position ${row.position}: meant ${listed(row.meant)}; read ${listed(row.read)}`;
}

// A finding in one rank's copy, SITE.rankN, goes by the name of the whole site.
function findingAt(site, findings) {
  if (site.status === "agrees") return undefined;
  const [, name, rank] = site.site.match(/^(.*?)(?:\.rank(\d+))?$/s);
  const here = findings.filter((one) => one.layer === site.layer && one.site === name);
  return here.find((one) => String(one.rank) === rank) ?? here[0];
}

function keysView(site, findings) {
  const rows = findingAt(site, findings)?.diagnosis?.keys;
  if (!rows) return [];
  const scale = keyScale(rows);
  const sequences = rows.map((row) => row.sequence);
  const down = [positionAxis(rows.map((row) => row.position)), ...(new Set(sequences).size > 1 ? [sequenceAxis(sequences)] : [])];
  const [meant, read] = ["meant", "read"].map((side) => keyPicture(rows, side, scale));
  const isWrong = (row) => ["meant", "read"].some((side) => stretchesOf(row, side).some(({ kinds }) => kinds.some((kind) => kind !== "right")));
  const start = [rows.findIndex(isWrong), 0];
  const [cells, readout] = withCursor(read, { label: "Keys read by each row", rows: rows.length, columns: 1, start, readOut: (row) => keysInWords(rows[row]) });
  const side = (title, picture) => make("figure", {}, make("figcaption", {}, title), framed(picture, down, [scale.axis]));
  const pair = make("div", { class: "pair" }, side("meant", meant), side("read", cells));

  const kinds = Object.keys(KEY_KINDS).filter((kind) => pair.querySelector(`[data-kind="${kind}"]`));
  const entries = kinds.map((kind) => make("span", { class: "entry" }, keyMark(kind), KEY_KINDS[kind].meaning));
  const shortened = scale.cuts.length > 0 ? [hint("A dotted line stands for positions that are left out, in which nothing changes.")] : [];
  return [make("div", { class: "keys" }, caption("Keys meant and read"), make("p", { class: "hint legend" }, ...entries), pair, readout, ...shortened)];
}
