// One step from the inside: every block's life, stacked, and what was live at a chosen instant.

const STEP_PLOT_HEIGHT = 300;
const STRIP_HEIGHT = 18;
const LIVE_ROWS = 10;
const LEGEND_ENTRIES = 24;
/** A pointer that moves less than this between press and release has clicked. */
const CLICK_PIXELS = 4;
const LEAST_ZOOMED_EVENTS = 4;

/** The zoom and the chosen instant of each trace that has been shown. */
const stepViews = new WeakMap();

function stepSection() {
  if (device()?.traces === OMITTED) return leftOut();
  const found = part(device()?.traces);
  if (!found) return note("No step was traced.");
  const notes = found.notes.map((text) => note(prose(text)));
  const trace = found.traces.find(({ role }) => role === state.trace) ?? found.traces[0];
  if (!trace) return notes;
  const lives = livesOf(trace);
  if (!stepViews.has(trace)) stepViews.set(trace, { zoom: null, instant: lives.highest });
  const [view, colours] = [stepViews.get(trace), coloursOf(lives, state.colours)];
  const live = el("div", { class: "live" });
  const entry = ({ name, variable }) => el("span", {}, swatch(variable), name);
  const more = colours.entries.length - LEGEND_ENTRIES;
  return [
    note(`The life of every block in ${trace.title}${found.stage ? `, in ${found.stage}` : ""}. The oldest is at the bottom, and those too`,
      " small to see are pooled in paler bands. Point at a block, click an instant, or drag to zoom."),
    trace.caveats.map((text) => el("p", { class: "left-out" }, text)),
    el("div", { class: "controls" },
      tabs(found.traces.map(({ role, title }) => [role, title]), trace.role, (role) => update({ trace: role })),
      tabs([["category", "by category"], ["module", "by module"]], state.colours, (by) => update({ colours: by })),
      view.zoom && el("button", { class: "link", onclick: () => zoomStep(view, null) }, "Show the whole step"),
    ),
    stepPlot(lives, colours, view, (instant) => put(live, liveTable(lives, instant))),
    el("div", { class: "legend" }, colours.entries.slice(0, LEGEND_ENTRIES).map(entry), more > 0 && `and ${more} more`),
    live,
    notes,
  ];
}

function zoomStep(view, zoom) {
  view.zoom = zoom;
  update({ trace: state.trace });
}

const milliseconds = (microseconds) => `${(microseconds / 1000).toFixed(microseconds < 1e5 ? 2 : 0)} ms`;
const spanAt = (spans, instant) => spans.find(([, first, last]) => first <= instant && instant <= last)?.[0];
const momentOf = (lives, instant) =>
  `event ${number(instant)}, at ${milliseconds(lives.elapsed[instant])} in ${spanAt(lives.phases, instant)}`;

function stepPlot(lives, colours, view, showInstant) {
  const [from, to] = view.zoom ?? [0, lives.events];
  const [width, bottom] = [contentWidth() - MARGIN.left - MARGIN.right, MARGIN.top + STEP_PLOT_HEIGHT];
  const x = (instant) => MARGIN.left + ((clamp(instant, from, to) - from) * width) / (to - from);
  const instants = columnInstants(lives, [from, to], width);
  const top = Math.max(1, highest(Array.from(instants, (instant) => lives.totals[instant])));
  const y = (bytes) => bottom - (bytes * STEP_PLOT_HEIGHT) / top;
  const canvas = el("canvas", {
    width, height: STEP_PLOT_HEIGHT, role: "img", "aria-label": `The blocks of ${lives.title}`,
    style: { left: `${MARGIN.left}px`, top: `${MARGIN.top}px` },
  });
  const hits = paintLives(canvas, lives, colours, instants, top);
  const chosen = svg("line", { class: "instant", y1: MARGIN.top, y2: bottom });
  const dragged = svg("rect", { class: "cursor", y: MARGIN.top, height: STEP_PLOT_HEIGHT, width: 0 });
  const slider = el("input", {
    type: "range", min: from, max: to - 1, "aria-label": "Instant", oninput: () => choose(+slider.value),
    style: { marginLeft: `${MARGIN.left}px`, width: `${width}px` },
  });

  function choose(instant) {
    slider.value = view.instant = instant;
    fill(chosen, { x1: x(instant + 0.5), x2: x(instant + 0.5) }, []);
    showInstant(instant);
  }

  const columnOf = (event) => clamp(Math.floor(event.clientX - canvas.getBoundingClientRect().left), 0, width - 1);
  let pressed = null;
  fill(canvas, {
    onpointerdown(event) {
      pressed = columnOf(event);
      canvas.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      const column = columnOf(event);
      const row = clamp(Math.floor(event.clientY - canvas.getBoundingClientRect().top), 0, STEP_PLOT_HEIGHT - 1);
      if (pressed == null) return showTip(event, blockTip(lives, colours, hits[row * width + column], instants[column]));
      fill(dragged, { x: MARGIN.left + Math.min(pressed, column), width: Math.abs(column - pressed) }, []);
    },
    onpointerup(event) {
      if (pressed == null) return;
      const [left, right] = [pressed, columnOf(event)].sort((a, b) => a - b);
      canvas.dispatchEvent(new Event("pointercancel"));
      if (right - left < CLICK_PIXELS) return choose(instants[columnOf(event)]);
      if (instants[right] - instants[left] >= LEAST_ZOOMED_EVENTS) zoomStep(view, [instants[left], instants[right] + 1]);
    },
    onpointercancel() {
      pressed = null;
      dragged.setAttribute("width", 0);
    },
    onpointerleave: leaveTip,
  }, []);

  choose(clamp(view.instant, from, to - 1));
  const frame = svg("svg", { width: contentWidth(), height: bottom + 2 * STRIP_HEIGHT + 26 },
    sizeLabels(top, y),
    strip("phase", lives.phases, x, bottom + 3, colour),
    strip("module", lives.layers, x, bottom + 4 + STRIP_HEIGHT, () => colour("box")),
    timeLabels(lives, [from, to], x, bottom + 2 * STRIP_HEIGHT + 20),
    stepMarks(lives, [from, to], x, y), chosen, dragged);
  return el("div", { class: "step" }, canvas, frame, slider);
}

function sizeLabels(top, y) {
  const [unit, name] = unitOf(top);
  const interval = niceInterval(top / unit, STEP_PLOT_HEIGHT / 55);
  return Array.from({ length: Math.floor(top / unit / interval) + 1 }, (_, index) =>
    svg("text", { class: "end", x: MARGIN.left - 8, y: y(index * interval * unit) + 4 }, index ? `${+(index * interval).toFixed(2)} ${name}` : "0"));
}

/** Events are evenly spaced, so the times under them are not. */
function timeLabels(lives, [from, to], x, y) {
  const inner = stepTicks(from, to, (x(to) - x(from)) / 1.5).filter((at) => x(at) > x(from) + 30 && x(at) < x(to) - 30);
  return [
    svg("text", { class: "end", x: MARGIN.left - 8, y }, "time"),
    inner.map((at) => svg("text", { class: "middle", x: x(at + 0.5), y }, milliseconds(lives.elapsed[at]))),
  ];
}

/** Spans are [name, first, last]. Those that would be under a pixel wide are left out. */
function strip(label, spans, x, y, colourOf) {
  const box = ([name, first, last]) => {
    const [left, width] = [x(first), x(last + 1) - x(first)];
    const letters = Math.floor((width - 4) / 6.5);
    const text = [0, -2, -1].map((start) => name.split(".").slice(start).join(".")).find((each) => each.length <= letters);
    return width >= 1 && [
      svg("rect", { class: "span", x: left, y, width, height: STRIP_HEIGHT, fill: colourOf(name), ...tipped(() => name) }),
      text && svg("text", { class: "middle", x: left + width / 2, y: y + 13 }, text),
    ];
  };
  return [svg("text", { class: "end", x: MARGIN.left - 8, y: y + 13 }, label), svg("g", { class: `strip ${label}` }, spans.map(box))];
}

/** The peak, and the last request that failed. */
function stepMarks(lives, [from, to], x, y) {
  const bytes = lives.totals[lives.highest];
  const marks = [
    [lives.highest, `${bytes < lives.peak ? "highest before the cut" : "peak"}: ${size(bytes)}`, -9],
    ...lives.failures.slice(-1).map(([at, requested]) => [at, `a request for ${size(requested)} failed`, 18]),
  ];
  return marks.filter(([at]) => from <= at && at < to).map(([at, label, offset]) => {
    const [centre, height] = [x(at + 0.5), y(lives.totals[at])];
    const half = label.length * 3.5;
    return [
      svg("circle", { class: "mark", cx: centre, cy: height, r: 3.5 }),
      svg("text", { class: "strong middle", x: clamp(centre, x(from) + half, x(to) - half), y: Math.min(height + offset, y(0) - 6) }, label),
    ];
  });
}

function blockTip(lives, colours, hit, instant) {
  const moment = el("div", { class: "context" }, `${size(lives.totals[instant])} in all after ${momentOf(lives, instant)}`);
  if (hit === NO_BLOCK) return moment;
  if (hit < NO_BLOCK) return [el("b", {}, `small blocks: ${colours.entries[-2 - hit].name}`), moment];
  const origin = lives.origins[lives.origin[hit]];
  const [born, freed] = [lives.born[hit], lives.freed[hit]];
  const lines = origin.stack.map((line) => lives.lines[line]);
  return [
    el("b", {}, size(lives.bytes[hit]), lives.count[hit] > 1 && ` in ${count(lives.count[hit], "block")}`, ` of ${spaced(origin.category)}`),
    origin.facts.map(([name, value]) => el("div", {}, `${name}: `, code(value))),
    (lines[0]?.place === origin.place ? lines : [origin, ...lines]).map((line) => el("div", {}, placeAndText(line))),
    el("div", {}, born < 0 ? "Made earlier" : `Made in ${spanAt(lives.phases, born)}`,
      freed < lives.events ? `, released in ${spanAt(lives.phases, freed)}.` : ", and still live at the end."),
    moment,
  ];
}

function liveTable(lives, instant) {
  const [rows, total, unexplained] = [liveAt(lives, instant), lives.totals[instant], lives.unexplained[instant]];
  const rest = rows.splice(LIVE_ROWS);
  const figure = (bytes) => metered(size(bytes), bytes / total);
  const row = ({ origin, own, bytes, blocks }) => {
    const line = lives.lines[origin.stack[0]];
    const from = own != null && lives.lines[own].place !== origin.place && `from ${lives.lines[own].place}`;
    const place = placeAndText({ ...(line?.place === origin.place ? line : origin), from });
    return [figure(bytes), number(blocks), [swatch(origin.category), spaced(origin.category)], place];
  };
  const restOf = (key) => sum(rest.map((each) => each[key]));
  return [
    el("h3", {}, `Live after ${momentOf(lives, instant)}: ${size(total)}`),
    table(">><~", ["bytes", "blocks", "category", "made at"], [
      ...rows.map(row),
      ...(rest.length ? [[figure(restOf("bytes")), number(restOf("blocks")), "", `(${rest.length} more)`]] : []),
      ...(unexplained ? [[figure(unexplained), "", [swatch("unexplained"), "unexplained"], ""]] : []),
    ]),
  ];
}
