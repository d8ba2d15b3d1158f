// The map of sites by layer.

const GLYPHS = { diverges: "×", inherits: "n", unjudged: "?", missing: "–" };
const MEANINGS = {
  agrees: "agrees",
  diverges: "diverges",
  inherits: "inherits NaN or infinity",
  unjudged: "too noisy to judge",
  missing: "missing",
};
const MOST_WIDE_LAYERS = 36; // more get narrow cells, and a number on every fifth

// A site that the first layer lacks, such as a router, still goes after the site that it follows.
function namesInOrder(sites) {
  const names = [];
  sites.forEach((site, i) => {
    if (names.includes(site.site)) return;
    const followsInLayer = site.layer !== null && sites[i - 1]?.layer === site.layer;
    names.splice(followsInLayer ? names.indexOf(sites[i - 1].site) + 1 : names.length, 0, site.site);
  });
  return names;
}

function siteMap(sites, colours, select) {
  const layers = [...new Set(sites.map((site) => site.layer).filter((layer) => layer !== null))].sort((a, b) => a - b);
  const isDense = layers.length > MOST_WIDE_LAYERS;
  const names = namesInOrder(sites);
  const cells = new Map();
  const grid = names.map((name) => {
    const byLayer = new Map(sites.filter((site) => site.site === name).map((site) => [site.layer, site]));
    return (byLayer.has(null) ? [null] : layers).map((layer) => byLayer.get(layer));
  });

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
  const tickOf = (layer, i) =>
    make("th", { scope: "col", "aria-label": `layer ${layer}` }, isDense && i % 5 !== 0 ? "" : make("span", {}, layer));

  const header = make("tr", {}, make("th", { scope: "row" }, "layer"), ...layers.map(tickOf));
  const rows = grid.map((line, row) =>
    make("tr", {}, make("th", { scope: "row" }, names[row]), ...line.map((site, column) => cellOf(site, row, column))),
  );
  const closest = sites.reduce((a, b) => (b.ratio > a.ratio ? b : a));
  choose(sites.find((site) => site.status === "diverges") ?? closest, false);
  const attributes = { class: isDense ? "map dense" : "map", role: "grid", "aria-label": "Sites by layer" };
  return make("div", { class: "scroll" }, make("table", attributes, header, ...rows));
}

// A narrow window holds only some of the layers. This scrolls the map, and not the page.
function revealChosenSite(map) {
  const cell = map.querySelector('[aria-selected="true"]');
  const hidden = cell?.colSpan === 1 ? cell.getBoundingClientRect().right - map.getBoundingClientRect().right : 0;
  if (hidden > 0) map.scrollLeft = hidden + map.clientWidth / 4;
}

function legend(sites, colours) {
  const entry = (...parts) => make("span", { class: "entry" }, ...parts);
  const ratios = [[0.01, "0.01"], [1, "1"], [2, "2"], [1e6, "a million"]];
  const glyphs = Object.keys(GLYPHS).filter((status) => sites.some((site) => site.status === status));
  return hint(entry("Error over its limit:"), ...ratios.map(([ratio, text]) => entry(swatch(ratio, colours), text)),
    ...glyphs.map((status) => entry(`${GLYPHS[status]} ${MEANINGS[status]}`)), "\nClick a site, or move with the arrow keys.");
}
