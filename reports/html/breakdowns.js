// A site's errors by sequence, expert or rank.

const MOST_LISTED_GROUPS = 16; // more get a chart, and only the worst few are listed
const WORST_GROUPS = 5;
const GROUP_KINDS = new Map([
  ["sequence", { noun: "sequence", title: "By sequence" }],
  ["expert", { noun: "expert", title: "By expert", note: "A row counts for every expert that it chose." }],
  ["rank", { noun: "rank", title: "By rank", note: "Each rank's share or copy. A copy with the same bits as the first is left out." }],
  ["part", { noun: "rank", title: "By part of the sum", note: "Each rank's part, before the parts are added." }],
]);

const wrongShare = (group) => group.wrong_rows / group.rows;
const worstFirst = (groups) => [...groups].sort((a, b) => wrongShare(b) - wrongShare(a) || b.ratio - a.ratio);

function groupTable(noun, groups, colours) {
  const rows = groups.map((group) => {
    const bar = make("span", { class: "bar" }, styled(make("span", {}), { width: percent(wrongShare(group)) }));
    return [
      group.id,
      make("span", {}, bar, `${group.wrong_rows} of ${group.rows}`),
      make("span", {}, swatch(group.ratio, colours), figure(group.ratio)),
    ];
  });
  return table("groups", [noun, "wrong rows", "worst, times the limit"], rows);
}

// A column for each group's share of wrong rows, in the colour of its worst ratio.
function groupChart(noun, groups, colours) {
  const columns = groups.map((group) =>
    styled(make("span", {}), { height: percent(wrongShare(group)), background: colours.ratio(levelOf(group.ratio)) }),
  );
  function readOut(_, index) {
    const { id, wrong_rows, rows, ratio } = groups[index];
    return `${noun} ${id}: ${wrong_rows} of ${rows} rows wrong, up to ${figure(ratio)} times the limit`;
  }
  const start = [0, groups.indexOf(worstFirst(groups)[0])];
  const chart = make("div", { class: "columns" }, ...columns);
  const [cells, readout] = withCursor(chart, { label: `Wrong rows by ${noun}`, rows: 1, columns: groups.length, start, readOut });
  const shares = listedAxis("wrong rows", [0, 1, 0.5].map((share) => ({ label: percent(share), at: 1 - share })));
  return [framed(cells, [shares], [numberedAxis(noun, groups.map((group) => group.id))]), readout];
}

function breakdownView({ by, groups, left_out }, colours) {
  const { noun, title, note } = GROUP_KINDS.get(by) ?? { noun: by, title: `By ${by}` };
  const isMany = groups.length > MOST_LISTED_GROUPS;
  const notes = [
    note,
    by === "part" && groups.every((group) => group.wrong_rows === 0) && "They all agree, so the error arises in or after the sum.",
    left_out > 0 && `${left_out} more are left out, none with a larger share of wrong rows.`,
  ].filter(Boolean);
  return make("div", { class: isMany ? "breakdown many" : "breakdown", "data-by": by },
    caption(title),
    ...(isMany ? groupChart(noun, groups, colours) : []),
    groupTable(noun, isMany ? worstFirst(groups).slice(0, WORST_GROUPS) : groups, colours),
    ...notes.map((text) => hint(text)));
}

function breakdowns(detail, colours) {
  if (!detail.breakdowns) return [];
  return [make("div", { class: "breakdowns" }, ...detail.breakdowns.map((one) => breakdownView(one, colours)))];
}
