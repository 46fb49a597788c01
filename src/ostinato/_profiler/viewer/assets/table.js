const MOST_ROWS = 500;
const mean = (frame) => (frame.count ? frame.time / frame.count : 0);
const rateColumn = (heading, amount, unit) => ({
  heading,
  value: (frame) => rate(frame, amount),
  text: (frame) => quantity(rate(frame, amount), unit),
});
const COLUMNS = [
  ...(comparing
    ? [
        { heading: "Change", value: (frame) => Math.abs(frame.time - frame.baseline), text: change },
        { heading: "Relative", value: (frame) => Math.min(frame.time / frame.baseline, 1e300), text: relativeChange },
        { heading: "Baseline", value: (frame) => frame.baseline, text: (frame) => duration(frame.baseline) },
      ]
    : [
        { heading: "Share", value: (frame) => frame.time, text: share },
        { heading: "Calls", value: (frame) => frame.count, text: (frame) => String(frame.count) },
      ]),
  { heading: "Mean", value: mean, text: (frame) => duration(mean(frame)) },
  ...(comparing ? [] : [rateColumn("Compute", "flops", "FLOP/s"), rateColumn("Bandwidth", "bytes", "B/s")]),
  // Sorted, each kind of kernel stands together.
  ...(profile.roof
    ? [{ heading: "Bound by", value: (frame) => (frame.bound === "memory" ? 1e3 : 0) + frame.attained, text: verdict }]
    : []),
];
const table = document.getElementById("kernels");
let [order, direction, listed] = [COLUMNS[0], 1, []];

// A kernel that is found by a node inside it shows that node.
function kernelRow(frame) {
  const nodes = wanted() ? String(frame.details.fuses ?? "").split(", ").filter((name) => normal(name).includes(wanted())) : [];
  const notes = [frame.place, ...(nodes.length ? [`fuses ${nodes.join(", ")}`] : [])];
  const name = element("td", {}, element("div", {}, swatch(colour(frame)), frame.name));
  name.append(...notes.map((note) => element("div", { className: "muted" }, ...breakable(note))));
  const row = element("tr", {}, name, ...COLUMNS.map((column) => element("td", {}, column.text(frame))));
  standFor(row, frame);
  return row;
}

// A path is never cut. It wraps, after a slash if it can.
function breakable(path) {
  return path.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);
}

function drawTable(kernels) {
  listed = kernels;
  for (const column of COLUMNS) column.cell.ariaSort = column !== order ? null : direction > 0 ? "descending" : "ascending";
  const shown = kernels.toSorted((a, b) => direction * (order.value(b) - order.value(a))).slice(0, MOST_ROWS);
  redraw(table.tBodies[0], ...shown.map(kernelRow));
  const counted = shown.length < kernels.length ? `${shown.length} of ${kernels.length}` : kernels.length;
  const text = kernels.length ? `${counted}, with ${share({ time: sum(kernels, "time") })} of the time` : "None is found";
  document.getElementById("listed").textContent = text;
}

for (const column of COLUMNS) {
  const onclick = () => {
    [order, direction] = [column, column === order ? -direction : 1];
    drawTable(listed);
  };
  column.cell = element("th", {}, element("button", { onclick }, column.heading));
}
table.tHead.append(element("tr", {}, element("th", {}, "Kernel"), ...COLUMNS.map(({ cell }) => cell)));
useArrowKeys(table.tBodies[0]);
