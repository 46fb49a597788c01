const PLOT = { left: 58, right: 0, top: 12, bottom: 378 };
const FINGER_RADIUS = 24;
const plot = document.getElementById("roofline");

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A logarithmic axis that covers the values, with a tick at each power of ten.
function axis(values, start, end) {
  const logarithms = values.map(Math.log10);
  const low = Math.floor(logarithms.reduce((a, b) => Math.min(a, b)) - 0.1);
  const high = logarithms.reduce((a, b) => Math.max(a, b)) + 0.4;
  return {
    least: 10 ** low,
    ticks: Array.from({ length: Math.floor(high) - low + 1 }, (_, step) => 10 ** (low + step)),
    at: (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start),
  };
}

function grid(x, y) {
  const { left, right, top, bottom } = PLOT;
  const tick = (value) => prefixed(value).trim();
  return [
    ...x.ticks.flatMap((value) => [
      shape("line", { class: "grid", x1: x.at(value), x2: x.at(value), y1: top, y2: bottom }),
      shape("text", { x: x.at(value), y: bottom + 16, "text-anchor": "middle" }, tick(value)),
    ]),
    ...y.ticks.flatMap((value) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y.at(value), y2: y.at(value) }),
      shape("text", { x: left - 6, y: y.at(value) + 4, "text-anchor": "end" }, tick(value)),
    ]),
    shape("text", { x: (left + right) / 2, y: bottom + 36, "text-anchor": "middle" }, "FLOP per byte"),
    shape("text", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, "FLOP/s"),
  ];
}

function roof(x, y, compute, memory) {
  const start = Math.max(x.least, y.least / memory.rate);
  const [x0, y0] = [x.at(start), y.at(start * memory.rate)];
  const [x1, y1] = [x.at(compute.rate / memory.rate), y.at(compute.rate)];
  const slope = `translate(${x0} ${y0}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`;
  const label = (peak, unit, attributes) =>
    shape("text", { class: "roof-label", ...attributes }, `${quantity(peak.rate, unit)}, ${peak.source}`);
  return [
    shape("path", { class: "roof", d: `M${x0} ${y0}L${x1} ${y1}H${PLOT.right}` }),
    label(compute, "FLOP/s", { x: PLOT.right, y: y1 - 18, "text-anchor": "end" }),
    label(memory, "B/s", { x: 24, y: -14, transform: slope }),
  ];
}

function regions(ridge) {
  const { top, bottom } = PLOT;
  return [
    shape("line", { class: "ridge", x1: ridge, x2: ridge, y1: top, y2: bottom }),
    shape("text", { x: ridge - 6, y: bottom - 6, "text-anchor": "end" }, "← memory"),
    shape("text", { x: ridge + 6, y: bottom - 6 }, "arithmetic →"),
  ];
}

function summary(kernels) {
  if (!profile.roof) {
    return "This device's peaks are not known. Write the page on the machine that was profiled, which measures them, or give --peak-flops and --peak-bandwidth.";
  }
  const part = (bound) => share({ time: sum(kernels.filter((frame) => frame.bound === bound), "time") });
  return `Kernels bound by arithmetic take ${part("arithmetic")} of the time, and those bound by memory ${part("memory")}. Larger dots take longer.`;
}

function dot(frame, isMatch, attributes) {
  const circle = shape("circle", { ...attributes, fill: colour(frame), class: isMatch ? "" : "faded" });
  if (!isMatch) return circle;
  Object.assign(circle, { role: "img", ariaLabel: `${frame.name}, ${frame.place}` });
  standFor(circle, frame);
  return circle;
}

function drawRoofline(kernels, matches) {
  const shown = kernels.filter(({ time, flops, bytes }) => time && flops && bytes).sort((a, b) => b.time - a.time);
  document.getElementById("verdict").textContent = shown.length ? summary(kernels) : "No kernel here counts its operations and bytes.";
  plot.setAttribute("height", shown.length ? 420 : 0);
  if (!shown.length) return redraw(plot);
  PLOT.right = plot.clientWidth - 12;
  const { arithmetic, memory } = profile.roof ?? {};
  const intensity = (frame) => frame.flops / frame.bytes;
  const ridge = arithmetic?.rate / memory?.rate;
  const [xs, ys] = profile.roof ? [[ridge / 10, ridge * 10], [arithmetic.rate / 10, arithmetic.rate]] : [[], []];
  const x = axis([...xs, ...shown.map(intensity)], PLOT.left, PLOT.right);
  const y = axis([...ys, ...shown.map((frame) => rate(frame, "flops"))], PLOT.bottom, PLOT.top);
  const [faded, found] = [shape("g", {}), shape("g", {})];
  for (const frame of shown) {
    const r = Math.max(3, 11 * Math.sqrt(frame.time / shown[0].time));
    const isMatch = matches(frame);
    (isMatch ? found : faded).append(dot(frame, isMatch, { cx: x.at(intensity(frame)), cy: y.at(rate(frame, "flops")), r }));
  }
  redraw(plot, ...grid(x, y), ...(profile.roof ? [...regions(x.at(ridge)), ...roof(x, y, arithmetic, memory)] : []), faded, found);
}

useArrowKeys(plot);
// A dot is smaller than a finger, so a tap beside one chooses it.
plot.addEventListener("click", ({ target, clientX, clientY }) => {
  if (frameOf.has(target)) return;
  const { left, top } = plot.getBoundingClientRect();
  const distance = ({ cx, cy }) => Math.hypot(left + cx.baseVal.value - clientX, top + cy.baseVal.value - clientY);
  const [nearest] = [...plot.querySelectorAll(".item")].sort((a, b) => distance(a) - distance(b));
  if (nearest && distance(nearest) < FINGER_RADIUS) showPanel(nearest);
  else hidePanel();
});
