"use strict";

const holder = document.getElementById("chart");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const day = (time) => new Date(time * 1000).toISOString().slice(0, 10);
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
  const [from, to] = apart < 86400 ? [5, 16] : [0, 10];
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
  const padded = (_, first, last) => {
    const margin = (last - first) / 50 || 43200;
    return [first - margin, last + margin];
  };
  const options = {
    width: holder.clientWidth,
    height: 220,
    tzDate: (stamp) => uPlot.tzDate(new Date(stamp * 1000), "Etc/UTC"),
    cursor: { drag: { x: false }, y: false },
    scales: { x: { range: padded }, y: { range: (_, __, top) => [0, top * 1.3] } },
    axes: [{ ...axis, space: 90, values: dates }, { ...axis, size: 64, values: (_, ticks) => ticks.map(seconds) }],
    series: [
      { label: "Run", value: (_, stamp, __, run) => (stamp ? `${day(stamp)}, ${versionAt(run)}` : "–") },
      { label: "Median", stroke: colour("link"), width: 1.5, spanGaps: true, value: time },
      edge,
      edge,
      ...kernels.map(() => ({ label: "Kernels", stroke: colour("quiet"), width: 1.5, spanGaps: true, value: time })),
    ],
    bands: [{ series: [2, 3], fill: colour("band") }],
    hooks: { draw: [marks] },
  };
  chart?.destroy();
  chart = new uPlot(options, [stack.times, median, high, low, ...kernels], holder);
  const said = cell.steps.map(([run, ratio, settled]) => {
    return `${stepLabel(ratio)} from ${day(stack.times[run])} (${versionAt(run)}${settled ? "" : ", not yet settled"}).`;
  });
  const runs = counted(median.filter(Boolean).length, "timed run");
  document.getElementById("steps").textContent = said.length ? `Steps: ${said.join(" ")}` : `No step in ${runs}.`;
  holder.setAttribute("aria-label", `Step time over ${runs} on ${stack.name}`);
}

function drawBars(chosen) {
  const peers = Object.entries(DATA.cells).filter(([, cell]) => cell.cell === chosen.cell && cell.now);
  const order = Object.keys(DATA.stacks);
  const longest = Math.max(...peers.map(([, cell]) => cell.now[1]));
  peers.sort(([, a], [, b]) => order.indexOf(a.stack) - order.indexOf(b.stack));
  const rows = peers.map(([anchor, cell]) => {
    const { name, hardware } = DATA.stacks[cell.stack];
    const bar = el("div", { class: cell === chosen ? "bar chosen" : "bar" });
    bar.style.width = `${(100 * cell.now[1]) / longest}%`;
    const label = el("th", { scope: "row" }, el("a", { href: `#${anchor}` }, name), el("span", { class: "quiet" }, ` ${hardware}`));
    return el("tr", {}, label, el("td", {}, bar), el("td", {}, seconds(cell.now[1])));
  });
  document.getElementById("bars").replaceChildren(...rows);
}

function draw() {
  const named = document.getElementById(location.hash.slice(1));
  shown = named?.matches(".result") ? named : (shown ?? document.querySelector(".result"));
  for (const result of document.querySelectorAll(".result")) result.classList.toggle("shown", result === shown);
  for (const link of document.querySelectorAll(".outcomes a")) {
    link.ariaCurrent = link.hash === `#${shown.id}` ? "true" : null;
  }
  const cell = DATA.cells[shown.id];
  document.getElementById("timing").hidden = !cell;
  if (!cell) return;
  drawHistory(cell, DATA.stacks[cell.stack]);
  drawBars(cell);
}

// Beside the table the result is already in view, and a jump to it would lose the reader's place.
document.querySelector(".case").addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || !matchMedia("(min-width: 1100px)").matches) return;
  event.preventDefault();
  history.replaceState(null, "", link.hash);
  draw();
});
document.body.classList.add("scripted");
document.querySelectorAll(".outcomes").forEach(arrowKeys);
addEventListener("hashchange", () => {
  draw();
  if (location.hash === `#${shown.id}`) shown.focus();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
new ResizeObserver(() => holder.clientWidth && chart?.setSize({ width: holder.clientWidth, height: 220 })).observe(holder);
draw();
if (matchMedia("(min-width: 1100px)").matches) addEventListener("load", () => scrollTo(0, 0));
