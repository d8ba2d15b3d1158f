// Draws each .explorer from the JSON inside it.

function describe(site, data, depth, colours) {
  const parts = [make(`h${depth}`, {}, `${nameOf(site)}: ${MEANINGS[site.status]}`)];
  if (site.ratio !== null) {
    const sees = site.sensitivity ? ` A relative error of ${figure(site.sensitivity, 1)} would have failed.` : "";
    parts.push(hint(`Worst value: ${figure(site.ratio)} times the limit.${sees}`));
  }
  parts.push(...keysView(site, data.findings), ...patchesView(site, data.findings, colours));
  const { detail } = site;
  if (detail && data.coverage.of_tokens) parts.push(...headsByTokens(detail, data, colours), ...breakdowns(detail, colours), ...worstValues(detail, data));
  return [...parts, ...attention(site, data, colours)];
}

function explore(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  data.tokens ??= [];
  data.sequences = data.sites.find((site) => site.detail?.sequences)?.detail.sequences;
  const sites = data.sites.filter((site) => site.status !== "omitted");
  const depth = Math.min(Number(root.dataset.depth), 6);
  function draw() {
    const colours = palette();
    const detail = make("div", { class: "detail" });
    const map = siteMap(sites, colours, (site) => detail.replaceChildren(...describe(site, data, depth, colours)));
    root.replaceChildren(make(`h${depth}`, {}, "Sites"), map, legend(sites, colours), detail, ...byDepth(data, sites, depth));
    revealChosenSite(map);
  }
  draw();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

document.querySelectorAll(".explorer").forEach(explore);
