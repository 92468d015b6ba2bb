// What was live at the peak: categories, a zoomable icicle, and the largest blocks.

const ICICLE_ROW = 27;
const BLOCKS_SHOWN = 8;
const TREES = [["module", "by module"], ["stack", "by stack"], ["own", "by your own lines"]];

function peakSection() {
  const peak = device()?.peak;
  if (!peak) return note("No peak was measured.");
  const when = `${peakSize(peak)}, ${peak.moment}.`;
  if (!peak.categories) return note(when, ` What held it is unknown: ${device().reason ?? "its blocks were not recorded"}.`);
  const categories = Object.entries(peak.categories).sort((a, b) => b[1] - a[1]);
  const entry = ([name, bytes]) => el("span", {}, swatch(name), spaced(name), el("b", {}, size(bytes)));
  const [trees, blocks] = [part(device().icicles), part(device().blocks)];
  return [
    note(when, peak.untracked > 0 && ` Another ${size(peak.untracked)} is in tensors that no allocator reports.`),
    stackedBar(categories.map(([name, bytes]) => [name, spaced(name), bytes])),
    el("div", { class: "legend" }, categories.map(entry)),
    trees && [
      el("div", { class: "controls" },
        tabs(TREES.filter(([name]) => trees[name]), trees[state.tree] ? state.tree : "stack", (tree) => update({ tree })),
        note("Click a box to zoom in, and one above it to zoom out."),
      ),
      icicle(trees[state.tree] ?? trees.stack),
    ],
    blocks?.length > 0 && largestBlocks(blocks),
    [device().icicles, device().blocks].includes(OMITTED) && leftOut(),
  ];
}

function icicle(root) {
  const holder = el("div", { class: "icicle" });

  function box(path, left, width, above) {
    const node = path.at(-1);
    const name = node.name ?? spaced(node.category);
    const dotted = state.tree === "module" && path.slice(1).map((each) => each.name).filter(Boolean).join(".");
    const tip = () => [
      el("b", {}, node.category ? [name, dotted && ` of ${dotted}`] : dotted || name, node.function && ` in ${node.function}`),
      node.text && el("div", {}, code(node.text)),
      el("div", {}, `${size(node.bytes)}, ${percent(node.bytes, root.bytes)} of the peak`),
    ];
    const style = { left: `${left}%`, width: `${width}%`, top: `${(path.length - 1) * ICICLE_ROW}px` };
    if (node.category) style.background = colour(node.category);
    const room = (width * contentWidth()) / 100 - 8 * name.length;
    const kind = node.category ? "leaf" : above && "above";
    return el("button", { class: kind, style, "aria-label": `${name} ${size(node.bytes)}`, onclick: () => draw(path), ...tipped(tip) },
      room > Math.min(10, 44 - 8 * name.length) && el("b", {}, name),
      room > 70 && [el("span", {}, size(node.bytes)), node.text && code(node.text)]);
  }

  function draw(focus) {
    const boxes = focus.slice(0, -1).map((_, depth) => box(focus.slice(0, depth + 1), 0, 100, true));
    const least = 150 / contentWidth();
    let depth = 0;
    (function place(path, left, width) {
      if (!(width >= least)) return;
      boxes.push(box(path, left, width));
      depth = Math.max(depth, path.length);
      for (const child of path.at(-1).children ?? []) {
        const share = Math.min(width, (width * child.bytes) / path.at(-1).bytes);
        place([...path, child], left, share);
        left += share;
      }
    })(focus, 0, 100);
    // It never shrinks, so that the page does not jump under the pointer.
    holder.style.height = `${Math.max(depth * ICICLE_ROW, holder.offsetHeight)}px`;
    holder.replaceChildren(...boxes);
    if (holder.isConnected) {
      hideTip();
      boxes[focus.length - 1].focus({ preventScroll: true });
    }
  }

  draw([root]);
  return holder;
}

function largestBlocks(blocks) {
  const shape = (block) => block.shape && `${block.dtype ?? ""}[${block.shape.join(", ")}]`;
  const row = (block) => [
    size(block.bytes),
    number(block.count),
    [swatch(block.category), spaced(block.category)],
    el("span", { class: "place" }, block.place),
    [block.name ?? block.module, block.shape && " ", block.shape && code(shape(block))],
  ];
  const shown = state.allBlocks ? blocks : blocks.slice(0, BLOCKS_SHOWN);
  return [
    el("h3", {}, "Largest blocks"),
    table(">><<~", ["each", "count", "category", "made at", "tensor or module"], shown.map(row)),
    shown.length < blocks.length && el("button", { class: "link", onclick: () => update({ allBlocks: true }) }, "Show more"),
  ];
}
