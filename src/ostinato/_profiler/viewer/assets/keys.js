// Each view is one stop for the Tab key, and the arrow keys move among its items.

const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, PageUp: -10, PageDown: 10 };

function inOrder(items, current, key) {
  if (key === "Home" || key === "End") return items.at(key === "Home" ? 0 : -1);
  return key in STEPS && items[Math.min(Math.max(items.indexOf(current) + STEPS[key], 0), items.length - 1)];
}

// `neighbour` gives the item that a key leads to, if the key is one that it knows.
function useArrowKeys(view, neighbour = inOrder) {
  view.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const next = neighbour([...view.querySelectorAll(".item")], event.target, event.key);
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  // On an SVG element itself, this listener would make it a stop of its own.
  addEventListener("focusin", ({ target }) => {
    if (!view.contains(target)) return;
    view.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
    target.tabIndex = 0;
  });
}

// Replaces a view's contents. The focus and the choice pass to the new items for the same frames.
function redraw(view, ...children) {
  const marked = [":focus", ".chosen"].map((selector) => frameOf.get(view.querySelector(selector)));
  const wasHidden = panel.hidden;
  view.replaceChildren(...children);
  const items = [...view.querySelectorAll(".item")];
  const [focused, chosen] = marked.map((frame) => frame && items.find((item) => frameOf.get(item) === frame));
  const stop = focused ?? items[0];
  stop?.setAttribute("tabindex", 0);
  if (marked[0]) stop?.focus({ preventScroll: true });
  if (chosen) showPanel(chosen);
  else if (marked[1] || wasHidden) hidePanel();
}
