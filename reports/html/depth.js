// The chart of drift or error by layer.

// Points are [layer, value], on a scale of logarithms.
function plot(points, label, marksLimit) {
  const powers = points.map(([, value]) => Math.max(-16, Math.min(12, Math.log10(value))));
  const low = Math.floor(Math.min(...powers, marksLimit ? 0 : Infinity));
  const high = Math.max(low + 1, Math.ceil(Math.max(...powers, marksLimit ? 0 : -Infinity)));
  const x = (i) => (i + 0.5) / points.length;
  const y = (power) => (high - power) / (high - low);
  const rule = (power, attributes) => shape("line", { x1: 0, x2: "100%", y1: percent(y(power)), y2: percent(y(power)), ...attributes });

  const step = Math.ceil((high - low) / 8);
  const ruled = [];
  for (let power = Math.ceil(low / step) * step; power <= high; power += step) ruled.push(power);
  const curve = shape("polyline", { points: powers.map((power, i) => `${x(i)},${y(power)}`).join(" ") });
  const dots = points.map(([layer, value], i) =>
    shape("circle", { cx: percent(x(i)), cy: percent(y(powers[i])), r: 3, class: marksLimit && value > 1 ? "over" : "" },
      shape("title", {}, `layer ${layer}: ${figure(value)}`)),
  );
  const svg = shape("svg", { role: "img", "aria-label": label },
    ...ruled.map((power) => rule(power, {})),
    ...(marksLimit ? [rule(0, { class: "limit" })] : []),
    shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, curve),
    ...dots);
  const ticks = ruled.map((power) => ({ label: Math.abs(power) <= 2 ? figure(10 ** power) : `1e${power}`, at: y(power) }));
  const values = listedAxis(marksLimit ? "times the limit" : "relative error", ticks);
  return [hint(label), make("div", { class: "plot" }, framed(svg, [values], [numberedAxis("layer", points.map(([layer]) => layer))]))];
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
