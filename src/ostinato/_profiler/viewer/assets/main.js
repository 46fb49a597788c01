let focus = profile.root;

function draw() {
  const text = wanted();
  const matches = (frame) => frame.searched.includes(text);
  const isGone = (frame) => frame.baseline && !frame.time && !frame.children.length;
  const kernels = [...descendants(focus)].filter((frame) => isKernel(frame) || isGone(frame));
  tip.hidden = true;
  drawFlame(focus, matches, (frame) => {
    focus = frame;
    draw();
  });
  drawRoofline(kernels, matches);
  drawTable(kernels.filter(matches));
}

function drawHeader({ title, devices, root }) {
  const totals = [
    [comparing ? "One call of each kernel" : "Kernel time", duration(root.time)],
    comparing ? ["Change", `${change(root)} (${relativeChange(root)})`] : ["Launches", root.count.toLocaleString("en")],
    ["Compute", quantity(rate(root, "flops"), "FLOP/s")],
    ["Bandwidth", quantity(rate(root, "bytes"), "B/s")],
  ];
  const entries = totals.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  document.title = document.getElementById("title").textContent = title;
  document.getElementById("devices").textContent = devices.join(", ");
  document.getElementById("totals").replaceChildren(...entries);
}

drawHeader(profile);
drawLegend();
draw();
search.addEventListener("input", draw);
addEventListener("resize", draw);
