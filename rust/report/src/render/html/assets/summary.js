// What is said of the whole job: the conclusion, the findings, and what was not measured.

const peakSize = (peak) => (peak.exact ? "" : "at least ") + size(peak.bytes);
const trainingPeak = (rank) => (rank.trains ? rank.devices[0].peak : null);
const gpuOf = (device) => summary.gpus.find((gpu) => gpu.uuid === device.uuid);
const rankLink = (rank, label = `rank ${rank}`) =>
  el("button", { class: "link", onclick: () => chooseRank(rank) }, label);

/** A gap under 1% and under 1 MiB is the loss and a few logged scalars. */
function unevenness() {
  const gap = summary.imbalance;
  return gap && (gap.spread >= 2 ** 20 || gap.spread * 100 > trainingPeak(ranks.get(gap.heavy)).bytes) ? gap : null;
}

function headline() {
  const heavy = ranks.get(summary.heaviest);
  const facts = [count(summary.world_size, "rank"), summary.steps > 0 && count(summary.steps, "training step"), summary.started];
  return [
    el("p", { class: "facts" }, [`Run ${summary.run}`, ...facts].filter(Boolean).join(" · ")),
    heavy ? conclusion(heavy) : el("h1", {}, "No memory was measured on the training device"),
    summary.troubles.map((text) => el("p", { class: "trouble" }, text)),
    summary.warnings.length > 0 && el("p", { class: "trouble" }, "Some files could not be read. The notes at the end name them."),
  ];
}

function conclusion(heavy) {
  const [device, gap] = [heavy.devices[0], unevenness()];
  const { peak, ledger } = device;
  const where = `on ${device.device}, ${peak.moment}.`;
  if (gap) {
    const more = `${size(gap.spread)} (${percent(gap.spread, peak.bytes - gap.spread)}) more than rank ${gap.light}`;
    const since = gap.since != null && ` The gap has been open since step ${number(gap.since)}.`;
    return [el("h1", {}, `Rank ${heavy.rank} needs ${more}`), lead(`It peaks at ${peakSize(peak)} ${where}`, since)];
  }
  const compared = summary.imbalance
    ? " The ranks are level."
    : ranks.size > 1 && " The ranks cannot be compared, since not all have an exact peak.";
  return [el("h1", {}, `Tensors peak at ${peakSize(peak)}`), lead(`That is rank ${heavy.rank} ${where}`, compared)];

  function lead(...sentences) {
    const total = gpuOf(device)?.total;
    const shown = ledger && ` nvidia-smi showed ${size(ledger.device_used)}${total ? ` of ${size(total)}` : ""} on that GPU.`;
    return el("p", { class: "lead" }, sentences, shown);
  }
}

function findingCard(finding, index) {
  const symptoms = summary.findings.map((other, at) => other.cause === index && findingCard(other, at)).filter(Boolean);
  const frames = finding.stack.map((frame) => el("li", {}, placeAndText(frame)));
  const callers = frames.length > 1 &&
    el("details", {}, el("summary", {}, count(frames.length - 1, "caller")), el("ol", { class: "stack" }, frames.slice(1)));
  return el("article", { class: `finding ${finding.severity}` },
    el("header", {},
      el("span", { class: "severity" }, finding.severity),
      el("h3", {}, finding.code),
      ranks.has(finding.rank) && rankLink(finding.rank, finding.ranks),
      finding.bytes != null && el("b", {}, size(finding.bytes)),
    ),
    el("p", {}, prose(finding.message)),
    frames.length > 0 && el("ol", { class: "stack" }, frames[0]),
    callers,
    finding.fix && el("p", {}, el("b", {}, "Fix: "), prose(finding.fix)),
    symptoms.length > 0 && el("div", { class: "symptoms" }, el("h4", {}, "This also causes"), symptoms),
  );
}

function findingsSection() {
  const cards = summary.findings.map((finding, index) => finding.cause == null && findingCard(finding, index));
  const gap = unevenness();
  const widest = highest(gap?.lines.map((row) => Math.abs(row.bytes)) ?? []);
  const row = (line) => [metered(signed(line.bytes), Math.abs(line.bytes) / widest), placeAndText(line)];
  return [
    cards,
    cards.length === 0 && note("No diagnosis found anything."),
    summary.more_findings > 0 && note(`${count(summary.more_findings, "lesser finding")} are in `, code("merge --format json"), "."),
    gap?.lines.length > 0 && [
      el("h3", {}, "Lines that make up the gap between ", rankLink(gap.heavy), " and ", rankLink(gap.light)),
      table(">~", null, gap.lines.map(row)),
    ],
  ];
}

function notesSection() {
  const thinned = job.ranks.filter((rank) => [rank, ...rank.devices].flatMap(Object.values).includes(OMITTED));
  const notes = [
    ...summary.warnings,
    ...summary.notes,
    summary.stages_left_out && `The charts show at most ${summary.stages_left_out} stages: those with the highest peaks.`,
    thinned.length > 0 && `To keep this file small, some detail of ${count(thinned.length, "rank")} is left out. ` +
      "The heaviest, the lightest and those with findings were given room first.",
    `Made by lightning-memprof ${summary.version}. \`lightning-memprof explain CODE\` says more about a finding.`,
  ];
  return el("ul", { class: "notes" }, notes.filter(Boolean).map((text) => el("li", {}, prose(text))));
}
