// Sizes by step. Wherever steps share a pixel, the highest is drawn, so a peak is never lost.

const MARGIN = { left: 68, right: 12, top: 24, bottom: 26 };
const LEAST_COLUMN_PIXELS = 3;
const PIXELS_FOR_PHASES = 36;
const FLOOR = { name: "floor", label: "reached in every phase" };

function niceInterval(span, ticks) {
  const rough = span / ticks;
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
}

function stepTicks(from, to, pixels) {
  const interval = Math.max(1, niceInterval(to - from, Math.max(2, pixels / 90)));
  const first = Math.ceil(from / interval);
  const length = Math.max(0, Math.ceil(to / interval) - first);
  return Array.from({ length }, (_, index) => (first + index) * interval);
}

const stepRange = (from, to) => (to - from > 1 ? `steps ${number(from)} to ${number(to - 1)}` : `step ${number(from)}`);

/** The buckets from step `from` to `to`, merged until each is wide enough to see. */
function chartColumns(stage, names, [from, to], pixels) {
  const [first, end] = [Math.floor(from / stage.width), Math.ceil(to / stage.width)];
  const stride = Math.ceil(((end - first) * LEAST_COLUMN_PIXELS) / pixels);
  const columns = [];
  for (let start = first; start < end; start += stride) {
    const stop = Math.min(start + stride, end);
    const values = Object.fromEntries(names.map((name) => [name, highest(stage.columns[name].slice(start, stop))]));
    columns.push({ from: start * stage.width, to: Math.min(stop * stage.width, stage.last + 1), values });
  }
  return columns;
}

/** In a step that has room for its bands side by side, the edges of each by name. */
function sideBySide({ from, to, values }, bands, x) {
  const [left, right] = [x(from) + 2, x(to) - 2];
  if (to - from > 1 || right - left < PIXELS_FOR_PHASES) return null;
  const present = bands.filter(({ name }) => values[name] != null);
  const edge = (index) => left + (index * (right - left)) / present.length;
  return Object.fromEntries(present.map(({ name }, index) => [name, [edge(index), edge(index + 1)]]));
}

/**
 * A step with room shows its phases in their order. Otherwise the lower ones stand in front, and the
 * lowest has no colour of its own: it would look as if that phase took what all of them hold.
 */
function bandPaths(columns, bands, x, y) {
  const paths = Object.fromEntries([FLOOR, ...bands].map(({ name }) => [name, ""]));
  const box = (name, left, right, low, high) => (paths[name] += `M${left} ${y(low)}V${y(high)}H${right}V${y(low)}Z`);
  for (const column of columns) {
    const { from, to, values } = column;
    const names = bands.map(({ name }) => name).filter((name) => values[name] != null);
    const edges = sideBySide(column, bands, x);
    if (edges) {
      names.forEach((name) => box(name, ...edges[name], 0, values[name]));
    } else {
      names.sort((a, b) => values[a] - values[b]);
      const painted = (index) => (index === 0 && names.length > 1 ? FLOOR.name : names[index]);
      names.forEach((name, index) => box(painted(index), x(from), x(to), index ? values[names[index - 1]] : 0, values[name]));
    }
  }
  const path = ([name, d]) => svg("path", { d, class: "band", "data-series": name, fill: colour(name) });
  return Object.entries(paths).map(path);
}

/** A series that is `sampled` has a dot for each sample, and a gap where a step has none. */
function linePath(columns, { name, dashed, sampled }, x, y) {
  const has = (index) => columns[index]?.values[name] != null;
  const level = ({ from, to, values }, index) =>
    has(index) ? `${has(index - 1) ? "L" : "M"}${x(from)} ${y(values[name])}H${x(to)}` : "";
  const alone = columns.filter((_, index) => sampled && has(index) && !(has(index - 1) && has(index + 1)));
  return [
    svg("path", { d: columns.map(level).join(""), class: dashed ? "line dashed" : "line", "data-series": name, stroke: colour(name) }),
    alone.map(({ from, to, values }) =>
      svg("circle", { class: "sample", "data-sample": name, cx: x((from + to) / 2), cy: y(values[name]), r: 2.5, fill: colour(name) })),
  ];
}

/** For a series with no sample among the steps in view, the nearest on each side. */
function samplesAround(stage, { name, label }, [from, to]) {
  const values = stage.columns[name];
  const before = values.findLastIndex((bytes, index) => bytes != null && index * stage.width < from);
  const after = values.findIndex((bytes, index) => bytes != null && index * stage.width >= to);
  const known = [before, after].filter((index) => index >= 0).map((index) => `${size(values[index])} at step ${number(index * stage.width)}`);
  return note(swatch(name), `${label} was not sampled in these steps. It was ${known.join(", and ")}.`);
}

function chartAxes(top, [from, to], x, y, width, height) {
  const [unit, unitName] = unitOf(top);
  const interval = niceInterval(top / unit, height / 55);
  const levels = Array.from({ length: Math.floor(top / unit / interval) + 1 }, (_, index) => index * interval);
  return [
    levels.map((level) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(level * unit), y2: y(level * unit) }),
      svg("text", { class: "end", x: MARGIN.left - 8, y: y(level * unit) + 4 }, level ? `${+level.toFixed(2)} ${unitName}` : "0"),
    ]),
    stepTicks(from, to, width).map((step) => svg("text", { class: "middle", x: x(step + 0.5), y: height - 7 }, number(step))),
    svg("text", { class: "end", x: MARGIN.left - 24, y: height - 7 }, "step"),
  ];
}

/**
 * `bands` and `lines` are {name, label}, where a name is a column of `stage`. `view` keeps the zoom
 * and the hidden series between drawings. `limit` is {bytes, label}, and `mark` {step, band, bytes, label}.
 */
function stepChart({ stage, bands = [], lines = [], limit, mark, view, height, label }) {
  const holder = el("div", { class: "chart" });
  const measured = (series) => series.filter(({ name }) => stage.columns[name]?.some((bytes) => bytes > 0));
  const visible = (series) => measured(series).filter(({ name }) => !view.hidden.has(name));
  const zoomTo = (range) => {
    view.zoom = range;
    hideTip();
    keepingFocus(holder, draw);
  };

  function draw() {
    const width = contentWidth();
    const pixels = width - MARGIN.left - MARGIN.right;
    const shown = visible([...bands, ...lines]);
    const zoom = view.zoom?.[0] <= stage.last ? view.zoom : [0, Infinity];
    const columns = chartColumns(stage, shown.map(({ name }) => name), [zoom[0], Math.min(zoom[1], stage.last + 1)], pixels);
    const [from, to] = [columns[0].from, columns.at(-1).to];
    const most = highest(columns.flatMap(({ values }) => Object.values(values))) || 1024;
    // A limit far above would flatten all else.
    const limited = limit?.bytes < 1.6 * most;
    const top = 1.03 * Math.max(most, limited ? limit.bytes : 0);
    const x = (step) => +(MARGIN.left + (pixels * (step - from)) / (to - from)).toFixed(1);
    const y = (bytes) => +(MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (1 - bytes / top)).toFixed(1);
    const marked = columns.find((column) => mark?.step >= column.from && mark.step < column.to);
    const markEdges = marked && (sideBySide(marked, visible(bands), x)?.[mark.band] ?? [x(marked.from), x(marked.to)]);
    const cursor = svg("rect", { class: "cursor", y: MARGIN.top, height: y(0) - MARGIN.top, width: 0 });
    const plot = svg("svg", { width, height, role: "application", tabindex: 0, "aria-label": `${label}. Arrows read it, plus and minus zoom.` },
      chartAxes(top, [from, to], x, y, width, height),
      bandPaths(columns, visible(bands), x, y),
      visible(lines).map((line) => linePath(columns, line, x, y)),
      limited && [
        svg("line", { class: "limit", x1: x(from), x2: x(to), y1: y(limit.bytes), y2: y(limit.bytes) }),
        svg("text", { x: x(from) + 4, y: y(limit.bytes) - 6 }, `${limit.label}: ${size(limit.bytes)}`),
      ],
      marked && mark.bytes <= top && !view.hidden.has(mark.band) && !view.hidden.has("peak") && chartMark(mark, sum(markEdges) / 2, y(mark.bytes), width),
      cursor,
    );
    followPointer(plot, cursor, columns, shown, x, zoomTo);
    followKeys(plot, cursor, columns, shown, x, view, zoomTo, stage.last + 1);
    const unseen = visible(lines).filter(({ name, sampled }) => sampled && columns.every(({ values }) => values[name] == null));
    const reset = view.zoom && el("button", { class: "link", onclick: () => zoomTo(null) }, "Show all steps");
    const floor = plot.querySelector("[data-series=floor]").getAttribute("d") && el("span", {}, swatch(FLOOR.name), FLOOR.label);
    put(holder, el("div", { class: "legend" }, floor || null, measured([...bands, ...lines]).map(legendEntry), reset), plot,
      unseen.map((line) => samplesAround(stage, line, [from, to])));
  }

  function legendEntry({ name, label }) {
    const toggle = () => {
      if (!view.hidden.delete(name)) view.hidden.add(name);
      keepingFocus(holder, draw);
    };
    const kind = lines.some((line) => line.name === name) && "stroke";
    return el("button", { class: kind, "aria-pressed": String(!view.hidden.has(name)), onclick: toggle }, swatch(name), label);
  }

  draw();
  return holder;
}

function chartMark({ label }, x, y, width) {
  const onLeft = x > width / 2;
  return [
    svg("path", { class: "mark", d: `M${x} ${y - 2}l-5 -9h10Z` }),
    svg("text", { class: onLeft ? "strong end" : "strong", x: x + (onLeft ? -10 : 10), y: y - 6 }, label),
  ];
}

function columnTip(column, shown) {
  const value = ({ name, sampled }) => (column.values[name] != null ? size(column.values[name]) : sampled && "no sample");
  const cells = shown.filter(value).map((series) => [[swatch(series.name), series.label], value(series)]);
  return [el("b", {}, stepRange(column.from, column.to)), table("<>", null, cells)];
}

/** Hovering or a tap reads a column, and dragging zooms. */
function followPointer(plot, cursor, columns, shown, x, zoomTo) {
  let anchor = null;
  const under = (event) => {
    const pixel = event.clientX - plot.getBoundingClientRect().left;
    return columns.find(({ to }) => pixel < x(to)) ?? columns.at(-1);
  };
  const span = (column) => [Math.min((anchor ?? column).from, column.from), Math.max((anchor ?? column).to, column.to)];
  const read = (event) => {
    const [left, right] = span(under(event)).map(x);
    fill(cursor, { x: left, width: right - left }, []);
    showTip(event, columnTip(under(event), shown));
  };
  const leave = (event) => {
    anchor = null;
    if (event.pointerType !== "touch") cursor.setAttribute("width", 0);
    leaveTip(event);
  };
  fill(plot, {
    onpointerdown: (event) => {
      anchor = under(event);
      plot.setPointerCapture(event.pointerId);
      read(event);
    },
    onpointermove: read,
    onpointerup: (event) => {
      if (anchor && anchor !== under(event)) zoomTo(span(under(event)));
      anchor = null;
    },
    onpointerleave: leave,
    onpointercancel: leave,
    ondblclick: () => zoomTo(null),
  }, []);
}

/** The arrows read a column, and plus and minus zoom around it. `view.step` keeps the place between drawings. */
function followKeys(plot, cursor, columns, shown, x, view, zoomTo, steps) {
  const [from, to] = [columns[0].from, columns.at(-1).to];
  const index = () => Math.max(0, columns.findLastIndex((column) => column.from <= view.step));
  const read = (wanted) => {
    const column = columns[clamp(wanted, 0, columns.length - 1)];
    if (!(view.step >= column.from && view.step < column.to)) view.step = column.from;
    fill(cursor, { x: x(column.from), width: x(column.to) - x(column.from) }, []);
    showTip(pointAt(plot, x(column.to), MARGIN.top), columnTip(column, shown));
  };
  const zoom = (factor) => {
    const length = Math.max(1, Math.round((to - from) * factor));
    const first = clamp(Math.round((view.step ?? from) - length / 2), 0, Math.max(0, steps - length));
    zoomTo(length >= steps ? null : [first, first + length]);
  };
  fill(plot, {
    onfocus: () => plot.matches(":focus-visible") && read(index()),
    onblur: hideTip,
    onkeydown: onKeys({
      ArrowLeft: () => read(index() - 1), ArrowRight: () => read(index() + 1),
      PageUp: () => read(index() - 20), PageDown: () => read(index() + 20),
      Home: () => read(0), End: () => read(Infinity),
      "+": () => zoom(1 / 2), "=": () => zoom(1 / 2), "-": () => zoom(2), Escape: () => zoomTo(null),
    }),
  }, []);
}
