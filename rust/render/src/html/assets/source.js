// The source, with what each line allocated and released.

const OPEN_FILES = 2;

/** The file and line that a place such as "kit/.../net.py:12" stands for, if the page has that line's text. */
function findPlace(place) {
  const [, path, line] = /^(.+):(\d+)(?: \[.*\])?$/.exec(place ?? "") ?? [];
  const pieces = path?.split("...") ?? [];
  const fits = ([file, text, name]) => line in text && [file, name].some((known) =>
    known?.endsWith(pieces.at(-1)) && pieces.every((piece) => known.includes(piece)));
  const found = path ? data.source.filter(fits) : [];
  return found.length === 1 ? { file: found[0][0], line: +line } : null;
}

/** Only a place that leads somewhere is blue. */
function placeLink(place) {
  const line = findPlace(place);
  const open = () => {
    update({ line });
    const row = document.querySelector("#source .chosen");
    goTo("source");
    row?.scrollIntoView({ block: "center" });
  };
  return line ? el("button", { class: "place link", onclick: open }, place) : el("span", { class: "place" }, place);
}

function sourceSection() {
  if (device()?.lines === OMITTED) return leftOut();
  const lines = part(device()?.lines);
  if (!lines?.files.length) return note(`There are no lines${device()?.reason ? `: ${device().reason}` : ""}.`);
  const most = highest(lines.files.flatMap(([, rows]) => rows.map(([, held]) => held)));
  const files = [...lines.files].sort(([a], [b]) => (a == null) - (b == null));
  if (state.line && !files.some(([file]) => file === state.line.file)) files.unshift([state.line.file, []]);
  const listing = ([file, rows], index) => {
    const title = file?.split(/[\\/]/).slice(-2).join("/") ?? "Work with no line of yours";
    const held = highest(rows.map(([, bytes]) => bytes));
    const open = index < OPEN_FILES || file == null || file === state.line?.file;
    const draw = () => details.children.length === 1 && details.append(sourceTable(file, rows, most));
    const details = el("details", { class: "file", open: open && "", ontoggle: draw },
      el("summary", { title: file }, el("b", {}, title), held > 0 && el("span", {}, `one line holds ${size(held)}`)));
    if (open) draw();
    return details;
  };
  return [
    note(
      "“Held” is the most that a line's own blocks held at once. The other figures are for the whole run, booked to the " +
        "line that allocated or released them, and “peak” is the highest total that the line took the device to. " +
        "A row such as “[backward]” is work done for the line above while it was not running, and is in other rows too.",
    ),
    tabs([[false, "each line alone"], [true, "with the lines that it calls"]], state.calls, (calls) => update({ calls })),
    files.map(listing),
    lines.more > 0 && note(`${count(lines.more, "lesser line")} are in `, code("lightning-memprof lines"), "."),
  ];
}

function sourceTable(file, rows, most) {
  const blank = (bytes) => (bytes ? size(bytes) : "");
  const figures = ([, held, own, calls]) => {
    const [allocated, released, peak] = (state.calls && calls) || own;
    const net = allocated + released > 0 ? signed(allocated - released) : "";
    return [held > 0 && metered(size(held), held / most), blank(allocated), blank(released), net, blank(peak)];
  };
  const header = ["held", "allocated", "released", "net", "peak", file == null ? "" : "line", ""];
  if (file == null) {
    return table(">>>>>>~", header, rows.map((row) => [...figures(row), "", placeAndText({ place: row[4][0], text: row[4][1] })]));
  }
  const text = data.source.find(([name]) => name === file)?.[1] ?? {};
  const measured = new Map(rows.map((row) => [row[0], row]));
  const numbers = [...new Set([...Object.keys(text).map(Number), ...measured.keys()])].sort((a, b) => a - b);
  const indent = lowest(Object.values(text).filter((line) => line.trim()).map((line) => line.search(/\S/))) ?? 0;
  const named = (line) => summary.findings.filter(({ cause, severity, members, stack: [frame] }) =>
    members.includes(state.rank) && cause == null && severity !== "info" && frame?.at[0] === file && frame.at[1] === line);
  const empty = ["", "", "", "", ""];
  const cells = numbers.flatMap((line, index) => {
    const row = measured.get(line);
    const isChosen = state.line?.file === file && state.line.line === line;
    const shown = el("pre", { class: isChosen ? "chosen" : !row && "context" }, text[line]?.slice(indent) ?? "(its source is not in this report)", named(line).map(badge));
    const cell = [...(row ? figures(row) : empty), el("span", { class: "context" }, String(line)), shown];
    const gap = index > 0 && numbers[index - 1] !== line - 1 ? [[...empty, "⋮", ""]] : [];
    const indirect = (row?.[5] ?? []).map(([work, flow]) => [...figures([line, 0, flow]), "", el("pre", { class: "context" }, `↑ [${work}]`)]);
    return [...gap, cell, ...indirect];
  });
  return table(">>>>>>~", header, cells);
}
