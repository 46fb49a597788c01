// The profile, and what the three views have in common. The scripts are joined into one module.

const profile = JSON.parse(document.getElementById("data").textContent);
const search = document.getElementById("search");
const comparing = profile.root.baseline > 0;
const COLOURS = ["#6ea8e6", "#f2a35e", "#6cc59a", "#e8858c", "#b196e0", "#e0c75a", "#62c3d0"];
const OTHER_COLOUR = "#aab1ba";
const NEW_COLOUR = "#c9a6f0";

// A string among the children becomes a text node, so no name is ever parsed.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function scaled(value, units) {
  const [scale, unit] = units.find(([least]) => Math.abs(value) >= least * 0.9995) ?? units.at(-1);
  return `${Number((value / scale).toPrecision(3))} ${unit}`;
}

const duration = (time) => scaled(time, [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]]);
const prefixed = (value) => scaled(value, [[1e15, "P"], [1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]]);
const quantity = (value, unit) => (value ? prefixed(value) + unit : "–");
const rate = (frame, amount) => (frame.time ? (frame[amount] / frame.time) * 1e9 : 0);
const share = (frame) => `${((100 * frame.time) / (profile.root.time || 1)).toFixed(1)}%`;
const change = (frame) => (frame.time > frame.baseline ? "+" : "") + duration(frame.time - frame.baseline);
// A path is found whether it is typed as the table shows it or as the flame graph does.
const normal = (text) => text.toLowerCase().replaceAll(" / ", "/");
const wanted = () => normal(search.value).trim();
const verdict = (frame) => (frame.bound ? `${frame.bound} ${Math.round(100 * frame.attained)}%` : "–");
const isKernel = (frame) => frame.parent && frame.count > sum(frame.children, "count") + 1e-6;
const kind = (frame) => frame.name.replace(/ #\d+$/, "");

function relativeChange({ time, baseline }) {
  if (!time || !baseline) return time ? "new" : baseline ? "gone" : "–";
  const percent = Number((100 * (time / baseline - 1)).toFixed(1));
  return `${percent > 0 ? "+" : ""}${percent.toLocaleString("en")}%`;
}

function sum(frames, amount) {
  return frames.reduce((total, frame) => total + frame[amount], 0);
}

function* descendants(frame) {
  yield frame;
  for (const child of frame.children) yield* descendants(child);
}

function ancestors(frame) {
  return frame.parent ? [...ancestors(frame.parent), frame.parent] : [];
}

for (const frame of descendants(profile.root)) {
  for (const child of frame.children) child.parent = frame;
  frame.place = ancestors(frame).slice(1).map(({ name }) => name).filter((name) => name !== "<captured_at>").join("/");
  frame.path = frame.parent ? `${frame.parent.path}/${frame.name}` : frame.name;
  const { operator, fuses } = frame.details;
  const inside = [`${frame.place}/${frame.name}`, operator, fuses, frame.bound];
  frame.searched = normal([frame.path, ...inside].join("\n"));
}

// The kinds of kernel that take the most time, each with a colour and its time.
const palette = (() => {
  const times = new Map();
  for (const frame of descendants(profile.root)) {
    if (isKernel(frame)) times.set(kind(frame), (times.get(kind(frame)) ?? 0) + frame.time);
  }
  const largest = [...times].sort((a, b) => b[1] - a[1]).slice(0, COLOURS.length);
  return new Map(largest.map(([name, time], place) => [name, { colour: COLOURS[place], time }]));
})();

// The colour deepens ever more slowly, so a tenfold change still looks greater than a threefold one.
function changeColour(ratio) {
  if (ratio === Infinity) return NEW_COLOUR;
  const strength = 1 - 1 / (1 + Math.abs(Math.log2(Number.isNaN(ratio) ? 1 : ratio)));
  return `hsl(${ratio > 1 ? 5 : 212} ${Math.min(85, 600 * strength)}% ${90 - 40 * strength}%)`;
}

function colour(frame) {
  if (comparing) return changeColour(frame.time / frame.baseline);
  return isKernel(frame) ? (palette.get(kind(frame))?.colour ?? OTHER_COLOUR) : null;
}

function swatch(background) {
  const made = element("span", { className: "swatch" });
  made.style.background = background;
  return made;
}
