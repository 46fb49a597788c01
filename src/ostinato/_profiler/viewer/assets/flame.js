const ROW_HEIGHT = matchMedia("(pointer: coarse)").matches ? 34 : 22;
const SEPARATORS = /[/._ #]/g;
const ruler = Object.assign(element("canvas").getContext("2d"), { font: "12px system-ui, sans-serif" });
const flame = document.getElementById("flame");

// A run of frames that each have one child takes one row, named for them all.
function chain(frame) {
  const [only, ...others] = frame.children.filter(({ time }) => time > 0);
  return only && !others.length && !isKernel(frame) && !isKernel(only) ? [frame, ...chain(only)] : [frame];
}

// For each name, where the first word starts that tells it from the others.
function distinctStarts(names) {
  const sorted = [...new Set(names)].sort();
  const common = (name, other = "") => [...name.split(""), null].findIndex((letter, at) => letter !== other[at]);
  return new Map(
    sorted.map((name, place) => {
      const shared = name.slice(0, Math.max(common(name, sorted[place - 1]), common(name, sorted[place + 1])));
      return [name, ([...shared.matchAll(SEPARATORS)].at(-1)?.index ?? -1) + 1];
    }),
  );
}

// A label that is too long loses the start that it shares with its neighbours before its end is cut.
function fitted(label, pixels, distinctStart) {
  if (pixels < 28) return "";
  const fits = (start) => ruler.measureText(`${start ? "…" : ""}${label.slice(start)}`).width <= pixels - 7;
  const words = [...label.slice(0, distinctStart).matchAll(SEPARATORS)].map(({ index }) => index + 1);
  const start = [0, ...words].find(fits) ?? distinctStart;
  return start ? `…${label.slice(start)}` : label;
}

// Left and right stay in a row. Up leads to the parent, and down to the widest child.
function flameNeighbour(boxes, current, key) {
  const row = (step) => boxes.filter((box) => box.row === current.row + step);
  if (key === "ArrowUp") return row(-1).findLast((box) => box.left <= current.left) ?? current;
  if (key !== "ArrowDown") return inOrder(row(0), current, key);
  const children = row(1).filter((box) => ancestors(frameOf.get(box)).includes(frameOf.get(current)));
  return children.sort((a, b) => frameOf.get(b).time - frameOf.get(a).time)[0] ?? current;
}

useArrowKeys(flame, flameNeighbour);

function drawFlame(focus, matches, choose) {
  const pixels = flame.clientWidth;
  const boxes = document.createDocumentFragment();
  let rows = 0;

  function place(frames, row, left, width, className, distinctStart = 0) {
    const frame = frames.at(-1);
    const label = frames.map(({ name }) => name).join(" / ");
    const box = element("button", { className, row, left, ariaLabel: label });
    box.append(fitted(label, width * pixels, distinctStart));
    Object.assign(box.style, { top: `${row * ROW_HEIGHT}px`, left: `${100 * left}%`, width: `${100 * width}%` });
    box.style.height = `${ROW_HEIGHT - 1}px`;
    box.style.background = colour(frame) ?? "";
    box.classList.toggle("coloured", Boolean(colour(frame)));
    standFor(box, frame);
    box.addEventListener("click", () => choose(frames[0]));
    boxes.append(box);
    rows = Math.max(rows, row + 1);
  }

  function spread(first, row, left, distinctStart) {
    const frames = chain(first);
    const width = first.time / focus.time;
    if (!(width * pixels >= 0.5)) return;
    place(frames, row, left, width, [...descendants(first)].some(matches) ? "" : "faded", distinctStart);
    const { children } = frames.at(-1);
    const starts = distinctStarts(children.map(({ name }) => name));
    for (const child of children) {
      spread(child, row + 1, left, starts.get(child.name));
      left += child.time / focus.time;
    }
  }

  const above = ancestors(focus);
  for (let at = 0; at < above.length; ) {
    const frames = chain(above[at]).filter((frame) => above.includes(frame));
    place(frames, rows, 0, 1, "above");
    at += frames.length;
  }
  spread(focus, rows, 0);
  flame.style.height = `${rows * ROW_HEIGHT}px`;
  redraw(flame, boxes);
}

function drawLegend() {
  const changes = [0.1, 0.5, 0.9, 1, 1.1, 2, 10, Infinity];
  const entries = comparing
    ? changes.map((ratio) => [swatch(changeColour(ratio)), relativeChange({ time: 1, baseline: 1 / ratio })])
    : [...palette].map(([name, entry]) => [swatch(entry.colour), `${name} ${share(entry)}`]);
  document.getElementById("legend").replaceChildren(...entries.map((entry) => element("li", {}, ...entry)));
}
