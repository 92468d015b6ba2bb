// Ranks by step. Where ranks share a row, each cell shows the heaviest of them.

const HEAT_ROWS = 128;
const HEAT_COLOURS = [[253, 244, 214], [250, 196, 98], [232, 112, 66], [170, 44, 88], [66, 18, 90]];
const DARK = matchMedia("screen and (prefers-color-scheme: dark)");
/** From the lightest rank's to the heaviest's, which is the least like the page. */
const heatColours = () => (DARK.matches ? HEAT_COLOURS.toReversed() : HEAT_COLOURS);

function heatColour(share) {
  const colours = heatColours();
  const position = clamp(share || 0, 0, 1) * (colours.length - 1);
  const index = Math.min(Math.floor(position), colours.length - 2);
  const mix = (from, channel) => Math.round(from + (colours[index + 1][channel] - from) * (position - index));
  return `rgb(${colours[index].map(mix)})`;
}

/** Rows of {members, cells}, where a cell is {rank, bytes, value} or null. */
function heatRows(map, columns) {
  const all = [...ranks.keys()];
  const floors = columns.map((column) => (state.heat === "gap" ? lowest(all.map((rank) => map.rows[rank]?.[column])) : 0));
  const each = Math.ceil(all.length / HEAT_ROWS);
  return Array.from({ length: Math.ceil(all.length / each) }, (_, index) => {
    const members = all.slice(index * each, (index + 1) * each);
    const cell = (column) => {
      const bytes = highest(members.map((rank) => map.rows[rank]?.[column]));
      const rank = members.find((member) => map.rows[member]?.[column] === bytes);
      return bytes == null ? null : { rank, bytes, value: bytes - floors[column] };
    };
    return { members, cells: columns.map(cell) };
  });
}

function heatSection() {
  if (ranks.size < 2 || job.heat.length === 0) return null;
  const [map, stageTabs] = chooseStage(job.heat);
  const columns = Array.from({ length: Math.floor(map.last / map.width) + 1 }, (_, column) => column);
  const rows = heatRows(map, columns);
  const values = rows.flatMap(({ cells }) => cells.map((cell) => cell?.value));
  const [low, high] = [lowest(values) ?? 0, highest(values) ?? 0];
  // Colours span at least a hundredth of the peak, so that level ranks look level.
  const range = Math.max(high - low, (trainingPeak(ranks.get(summary.heaviest) ?? {})?.bytes ?? 0) / 100);
  const gradient = `linear-gradient(to right, ${heatColours().map((channels) => `rgb(${channels})`)})`;
  return [
    note(
      "Each rank's peak on its training device. Click a cell to choose its rank, or use the arrows and Enter.",
      rows[0].members.length > 1 && ` A row is the highest of ${rows[0].members.length} ranks.`,
      map.width > 1 && ` A column is the highest of ${count(map.width, "step")}.`,
    ),
    el("div", { class: "controls" },
      stageTabs,
      tabs([["peak", "peak"], ["gap", "above the lightest rank"]], state.heat, (heat) => update({ heat })),
      el("span", { class: "scale" }, size(low), el("i", { style: { background: gradient } }), size(Math.round(low + range))),
    ),
    heatMap(map, rows, (cell) => heatColour((cell.value - low) / range), low + range),
  ];
}

/** Among many ranks one cell is too small to notice, so the first that reaches `hottest` gets a ring. */
function heatMap(map, rows, colourOf, hottest) {
  const width = contentWidth();
  const [pixels, rowHeight] = [width - MARGIN.left - MARGIN.right, clamp(Math.floor(256 / rows.length), 2, 26)];
  const height = rowHeight * rows.length;
  const x = (step) => Math.round((pixels * Math.min(step, map.last + 1)) / (map.last + 1));
  const under = (event) => [Math.floor(event.offsetY / rowHeight), Math.floor(((event.offsetX / pixels) * (map.last + 1)) / map.width)];
  const read = (point, [row, column]) => {
    const [cell, step] = [rows[row]?.cells[column], column * map.width];
    if (!cell) return hideTip();
    const title = `rank ${cell.rank}, ${stepRange(step, Math.min(step + map.width, map.last + 1))}`;
    const gap = state.heat === "gap" && `, ${signed(cell.value)}`;
    showTip(point, el("b", {}, title), el("div", {}, peakSize({ ...trainingPeak(ranks.get(cell.rank)), bytes: cell.bytes }), gap));
  };
  const choose = ([row, column]) => rows[row]?.cells[column] && chooseRank(rows[row].cells[column].rank);
  let at = [Math.max(0, rows.findIndex(({ members }) => members.includes(state.rank))), 0];
  const move = (down, across) => () => {
    at = [clamp(at[0] + down, 0, rows.length - 1), clamp(at[1] + across, 0, rows[0].cells.length - 1)];
    read(pointAt(canvas, x(at[1] * map.width), at[0] * rowHeight), at);
  };
  const canvas = el("canvas", {
    width: pixels, height, role: "application", tabindex: 0, "aria-label": "Peak by rank and step", style: { left: `${MARGIN.left}px` },
    onpointermove: (event) => read(event, under(event)),
    onpointerleave: leaveTip,
    onclick: async (event) => {
      const cell = under(event);
      await choose(cell);
      read(event, cell);
    },
    onblur: hideTip,
    onkeydown: onKeys({
      ArrowUp: move(-1, 0), ArrowDown: move(1, 0), ArrowLeft: move(0, -1), ArrowRight: move(0, 1),
      PageUp: move(0, -20), PageDown: move(0, 20), Enter: () => choose(at),
    }),
  });
  const pen = canvas.getContext("2d");
  rows.forEach(({ cells }, row) => cells.forEach((cell, column) => {
    if (!cell) return;
    const left = x(column * map.width);
    pen.fillStyle = colourOf(cell);
    pen.fillRect(left, row * rowHeight, Math.max(1, x((column + 1) * map.width) - left), rowHeight - (rowHeight > 8 ? 1 : 0));
  }));
  const middle = (row) => (row + 0.5) * rowHeight;
  const every = 2 ** Math.ceil(Math.log2(Math.ceil(18 / rowHeight)));
  const chosen = rows.findIndex(({ members }) => members.includes(state.rank));
  const label = (row, rank, kind) => svg("text", { class: kind, x: MARGIN.left - 8, y: middle(row) + 4 }, `rank ${rank}`);
  const clear = (row) => row % every === 0 && Math.abs(row - chosen) * rowHeight > 12;
  const isHottest = (cell) => cell?.value >= hottest;
  const hotRow = rowHeight < 8 ? rows.findIndex(({ cells }) => cells.some(isHottest)) : -1;
  const hotStep = (rows[hotRow]?.cells.findIndex(isHottest) + 0.5) * map.width;
  const axes = svg("svg", { width, height: height + MARGIN.bottom },
    hotRow >= 0 && svg("circle", { class: "ring", cx: MARGIN.left + x(hotStep), cy: middle(hotRow), r: 9 }),
    rows.map(({ members }, row) => clear(row) && label(row, members[0], "end")),
    label(chosen, state.rank, "end strong"),
    svg("path", { class: "mark", d: `M${MARGIN.left + pixels + 2} ${middle(chosen)}l9 -5v10Z` }),
    stepTicks(0, map.last + 1, width).map((step) =>
      svg("text", { class: "middle", x: MARGIN.left + x(step + 0.5), y: height + 18 }, number(step))),
  );
  return el("div", { class: "heat" }, axes, canvas);
}
