"use strict";

const holder = document.getElementById("chart");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const day = (time) => new Date(time * 1000).toISOString().slice(0, 10);
const DAY = 86400;
const isWide = () => matchMedia("(min-width: 1100px)").matches;
let chart = null;
let shown = null;

// Little-endian float32: every run's lower quartile, then the medians, then the upper quartiles.
function unpack(text, parts = [0, 1, 2]) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const values = Array.from(new Float32Array(bytes.buffer), (value) => (value > 0 ? value : null));
  const runs = values.length / parts.length;
  return parts.map((part) => values.slice(part * runs, (part + 1) * runs));
}

function dates(_, ticks, __, ___, apart) {
  const [from, to] = apart < DAY ? [5, 16] : [0, 10];
  return ticks.map((time) => new Date(time * 1000).toISOString().slice(from, to).replace("T", " "));
}

function stepLabel(ratio) {
  return `${Math.max(ratio, 1 / ratio).toFixed(2)}× ${ratio > 1 ? "slower" : "faster"}`;
}

function rule(plot, time, stroke, dash, label, level) {
  const { ctx, bbox } = plot;
  const [x, scale] = [plot.valToPos(time, "x", true), devicePixelRatio];
  if (x < bbox.left || x > bbox.left + bbox.width) return;
  const onRight = x > bbox.left + bbox.width / 2;
  ctx.save();
  Object.assign(ctx, { strokeStyle: stroke, fillStyle: stroke, lineWidth: scale, textBaseline: "top" });
  Object.assign(ctx, { font: `600 ${12 * scale}px system-ui`, textAlign: onRight ? "right" : "left" });
  ctx.setLineDash(dash.map((length) => length * scale));
  ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
  ctx.fillText(label, x + (onRight ? -5 : 5) * scale, bbox.top + level * 15 * scale);
  ctx.restore();
}

function drawHistory(cell, stack) {
  const [low, median, high] = unpack(cell.times);
  const kernels = cell.kernels ? unpack(cell.kernels, [0]) : [];
  const disturbed = cell.disturbed ? unpack(cell.disturbed, [0]) : [];
  const versionAt = (run) => stack.versions.findLast(([start]) => start <= run)[1];
  const axis = { stroke: colour("quiet"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const time = (_, value) => (value ? seconds(value) : "–");
  const edge = { width: 0, points: { show: false }, spanGaps: true, value: time, class: "quartile" };
  const marks = (plot) => {
    const events = [...stack.versions.slice(1).map(([run]) => run), ...cell.edits];
    if (events.length < 40) events.forEach((run) => rule(plot, stack.times[run], colour("quiet"), [1, 4], "", 0));
    cell.steps.forEach(([run, ratio], place) => {
      rule(plot, stack.times[run], colour(ratio > 1 ? "bad" : "good"), [6, 3], stepLabel(ratio), place % 2);
    });
  };
  // uPlot's own range for a single run spans years.
  const [first, last] = [stack.times[0], stack.times.at(-1)];
  const midnight = first - (first % DAY);
  const range = last < midnight + DAY ? [midnight, midnight + DAY - 1] : [first - (last - first) / 50, last + (last - first) / 50];
  const rings = { show: true, size: 9, width: 2, stroke: colour("warn"), fill: colour("page") };
  const options = {
    width: holder.clientWidth,
    height: 220,
    tzDate: (stamp) => uPlot.tzDate(new Date(stamp * 1000), "Etc/UTC"),
    cursor: { drag: { x: false }, y: false },
    scales: { x: { range: () => range }, y: { range: (_, __, top) => [0, top * 1.3] } },
    axes: [{ ...axis, space: 90, values: dates }, { ...axis, size: 64, values: (_, ticks) => ticks.map(seconds) }],
    series: [
      { label: "Run", value: (_, stamp, __, run) => (stamp ? `${day(stamp)}, ${versionAt(run)}` : "–") },
      { label: "Median", stroke: colour("link"), width: 1.5, spanGaps: true, value: time },
      edge,
      edge,
      ...kernels.map(() => ({ label: "Kernels", stroke: colour("quiet"), width: 1.5, spanGaps: true, value: time })),
      ...disturbed.map(() => ({ label: "Disturbed", stroke: colour("warn"), paths: () => null, points: rings, value: time })),
    ],
    bands: [{ series: [2, 3], fill: colour("band") }],
    hooks: { draw: [marks] },
  };
  chart?.destroy();
  chart = new uPlot(options, [stack.times, median, high, low, ...kernels, ...disturbed], holder);
  const said = cell.steps.map(([run, ratio, settled]) => {
    return `${stepLabel(ratio)} from ${day(stack.times[run])} (${versionAt(run)}${settled ? "" : ", not yet settled"}).`;
  });
  const runs = counted(median.filter(Boolean).length, "timed run");
  const lost = disturbed.flat().filter(Boolean).length;
  const aside = lost ? ` ${counted(lost, "disturbed run")} not counted.` : "";
  document.getElementById("steps").textContent = (said.length ? `Steps: ${said.join(" ")}` : `No step in ${runs}.`) + aside;
  holder.setAttribute("aria-label", `Step time over ${runs} on ${stack.name}`);
}

function drawBars(chosen) {
  const peers = Object.entries(DATA.cells).filter(([, cell]) => cell.cell === chosen.cell && cell.now);
  const order = Object.keys(DATA.stacks);
  const longest = Math.max(...peers.map(([, cell]) => cell.now[0]));
  peers.sort(([, a], [, b]) => order.indexOf(a.stack) - order.indexOf(b.stack));
  const rows = peers.map(([anchor, cell]) => {
    const { name, hardware } = DATA.stacks[cell.stack];
    const bar = el("div", { class: cell === chosen ? "bar chosen" : "bar" });
    bar.style.width = `${(100 * cell.now[0]) / longest}%`;
    const label = el("th", { scope: "row" }, el("a", { href: `#${anchor}` }, name), el("span", { class: "quiet" }, ` ${hardware}`));
    const [wall, kernels, disturbed] = cell.now;
    const asides = [kernels && `kernels ${seconds(kernels)}`, disturbed && "disturbed"].filter(Boolean);
    const time = el("td", {}, seconds(wall), asides.map((words) => el("div", { class: "quiet" }, words)));
    return el("tr", {}, label, el("td", {}, bar), time);
  });
  document.getElementById("bars").replaceChildren(...rows);
}

const named = () => document.getElementById(location.hash.slice(1));
const results = [...document.querySelectorAll(".result")];

// The address names a result, or a variant, which stands for its worst result.
function draw() {
  const target = named();
  const variant = target?.matches(".variant") && target;
  if (variant) shown = results.find((each) => `variant-${each.dataset.variant}` === variant.id);
  else shown = target?.matches(".result") ? target : (location.hash && shown) || results[0];
  const table = variant || document.getElementById(`variant-${shown?.dataset.variant}`) || document.querySelector(".variant");
  for (const each of document.querySelectorAll(".result, .variant")) each.classList.toggle("shown", each === shown || each === table);
  for (const link of document.querySelectorAll(".outcomes a, .variants a")) {
    link.ariaCurrent = [shown, table].some((each) => link.hash === `#${each?.id}`) ? "true" : null;
  }
  const cell = shown && DATA.cells[shown.id];
  document.getElementById("timing").hidden = !cell;
  if (!cell) return;
  drawHistory(cell, DATA.stacks[cell.stack]);
  drawBars(cell);
}

// Beside the table the result is already in view, and a jump to it would lose the reader's place.
document.querySelector(".case").addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || !(isWide() || link.closest(".variants"))) return;
  event.preventDefault();
  if (link.hash !== location.hash) history.pushState(null, "", link.hash);
  draw();
});
document.body.classList.add("scripted");
document.querySelectorAll(".outcomes").forEach(arrowKeys);
addEventListener("popstate", draw);
addEventListener("hashchange", () => {
  draw();
  if (shown && shown === named() && !remembered().visited) shown.focus();
  remember({ visited: true });
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
new ResizeObserver(() => holder.clientWidth && chart?.setSize({ width: holder.clientWidth, height: 220 })).observe(holder);
if (location.hash && !named()) notice("The result that this address names is no longer on the site. Another one is shown.");
draw();
remember({ visited: true });
