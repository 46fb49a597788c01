// A frame's details: in a tooltip under the mouse, and in a panel for the frame that has the focus.

const tip = document.getElementById("tip");
const panel = document.getElementById("details");
// The frame that each box, dot and row stands for.
const frameOf = new WeakMap();

function facts(frame) {
  const shown = (name, value) => (name.includes("(ns)") && typeof value === "number" ? duration(value) : String(value));
  const percent = `${Math.round(100 * frame.attained)}%`;
  const cause = frame.attained > 1 && frame.bound === "memory" ? ", so a cache serves it" : "";
  return [
    ["time", `${duration(frame.time)} (${share(frame)})`],
    ...(comparing ? [["baseline", duration(frame.baseline)], ["change", `${change(frame)} (${relativeChange(frame)})`]] : []),
    ...(isKernel(frame) && !comparing ? [["calls", `${frame.count}, of ${duration(frame.time / frame.count)}`]] : []),
    ...(frame.bound ? [["bound by", `${frame.bound}, at ${percent} of its peak${cause}`]] : []),
    ["compute", quantity(rate(frame, "flops"), "FLOP/s")],
    ["bandwidth", quantity(rate(frame, "bytes"), "B/s")],
    ...Object.entries({ ...frame.metrics, ...frame.details })
      .filter(([name, value]) => value !== "" && !name.startsWith("device_"))
      .map(([name, value]) => [name.replace(/\s*\((ns|pty|exc)\)/g, ""), shown(name, value)]),
  ];
}

function describe(frame, container) {
  const rows = facts(frame).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  const place = element("div", { className: "muted" }, frame.place);
  container.replaceChildren(element("strong", {}, frame.name), place, element("dl", {}, ...rows));
}

function showTip(frame, { clientX, clientY }) {
  describe(frame, tip);
  tip.hidden = false;
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  const below = clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.top = `${Math.max(0, below ? clientY + 18 : clientY - tip.offsetHeight - 10)}px`;
}

// The panel keeps out of the way of its target, at the other end of the window.
function showPanel(target) {
  describe(frameOf.get(target), document.getElementById("facts"));
  [panel.hidden, tip.hidden] = [false, true];
  panel.classList.toggle("top", target.getBoundingClientRect().bottom > innerHeight - panel.offsetHeight - 8);
  for (const other of document.querySelectorAll(".chosen")) other.classList.remove("chosen");
  target.classList.add("chosen");
}

function hidePanel() {
  const chosen = document.querySelector(".chosen");
  if (panel.contains(document.activeElement)) chosen?.focus({ preventScroll: true });
  chosen?.classList.remove("chosen");
  panel.hidden = tip.hidden = true;
}

// Makes an element one of a view's items.
function standFor(target, frame) {
  frameOf.set(target, frame);
  target.tabIndex = -1;
  target.classList.add("item");
  target.addEventListener("pointermove", (event) => event.pointerType === "mouse" && showTip(frame, event));
  target.addEventListener("pointerleave", () => (tip.hidden = true));
  // A mouse has the tooltip, so it can zoom through the flame graph with no panel in its way.
  target.addEventListener("click", ({ pointerType }) => {
    if (pointerType !== "mouse" || target.localName !== "button") showPanel(target);
  });
}

addEventListener("focusin", ({ target }) => {
  if (frameOf.has(target) && target.matches(":focus-visible")) showPanel(target);
  else if (!frameOf.has(target) && !panel.contains(target)) hidePanel();
});
addEventListener("keydown", ({ key }) => key === "Escape" && hidePanel());
document.getElementById("close").addEventListener("click", hidePanel);
