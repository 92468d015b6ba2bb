// The GPU's ledger, bytes that move, and the host.

const LEDGER = [
  ["allocated", "allocated: live tensors"],
  ["cached_free", "cached: free, and kept by torch for the next step"],
  ["fragmented", "fragmented: free, in segments that are partly in use"],
  ["reserved", "reserved by torch", true],
  ["context_and_libraries", "CUDA context and libraries"],
  ["nccl", "NCCL's buffers"],
  ["process", "this process", true],
  ["other_ranks", "other ranks"],
  ["other_processes", "other processes"],
  ["unexplained", "unexplained"],
  ["device_used", "used, as nvidia-smi shows it", true],
];
const DIRECTIONS = { host_to_device: "to GPU", device_to_host: "to host", device_to_device: "on GPU" };
const HOST_LINES = [
  { name: "rss", label: "the rank (RSS)" },
  { name: "workers", label: "its workers (PSS)" },
  { name: "pinned", label: "pinned" },
  { name: "shm", label: "/dev/shm", dashed: true },
  { name: "cgroup", label: "cgroup, with page cache", dashed: true },
].map((line) => ({ ...line, sampled: true }));

const onGpu = () => device() != null && device().device !== "cpu";

function ledgerSection() {
  if (!onGpu()) return null;
  const { ledger, allocator, peak } = device();
  const gpu = gpuOf(device());
  const process = ({ rank, pid, used_bytes }) => `${rank == null ? `pid ${pid}` : `rank ${rank}`} ${size(used_bytes)}`;
  return [
    ledger ? ledgerTable(ledger, gpu) : note("There is no ledger: NVML gave no sample while torch's reserve held still."),
    ledger?.reason && note(`The rest cannot be split by process: ${ledger.reason}.`),
    note(
      ledger && peak?.exact && peak.bytes <= ledger.reserved &&
        `The peak needed ${size(peak.bytes)}, which is ${percent(peak.bytes, ledger.reserved)} of what is reserved. `,
      allocator && `At most ${size(allocator.peak_reserved_bytes)} was reserved. ` +
        `Allocation retries: ${number(allocator.retries)}. Out-of-memory errors: ${number(allocator.ooms)}. `,
      gpu?.processes?.length > 0 && `At its fullest, the GPU held: ${gpu.processes.map(process).join(", ")}.`,
    ),
  ];
}

function ledgerTable(ledger, gpu) {
  const unsplit = ledger.process == null && "this process's context, and other processes";
  const apart = (key) => ledger[key] - (key === "context_and_libraries" ? (ledger.nccl ?? 0) : 0);
  const rows = LEDGER.filter(([key]) => ledger[key] != null)
    .map(([key, label, total]) => [key, (key === "unexplained" && unsplit) || label, apart(key), total]);
  const parts = rows.filter(([, , , total]) => !total).map(([key, label, bytes]) => [`ledger-${key}`, label, bytes]);
  const row = ([key, label, bytes, total], index) =>
    Object.assign([total ? "=" : index > 0 && "+", size(bytes), [!total && swatch(`ledger-${key}`), label]], { total });
  const card = gpu?.total && ` ${gpu.name ?? "The GPU"} has ${size(gpu.total)}.`;
  return [note(`This is ${device().ledger_moment}.`, card), stackedBar(parts), table("<>~", null, rows.map(row))];
}

function movementSection() {
  if (device()?.movement === OMITTED) return leftOut();
  const movement = part(device()?.movement);
  if (!movement) return null;
  return [
    onGpu() && [el("h3", {}, "Copies and waits"), copies(movement)],
    onGpu() && el("h3", {}, "Traffic in the GPU's own memory"),
    movement.traffic ? traffic(movement.traffic) : note(`There is no estimate of traffic: ${movement.traffic_reason ?? "none was recorded"}.`),
    movement.activity && [el("h3", {}, "NVML over time, for the whole GPU"), activity(movement.activity)],
  ];
}

function copies({ copies: rows, copies_reason: reason, more_copies: more }) {
  if (reason) return note(`They were not measured: ${reason}.`);
  if (rows.length === 0) return note("Nothing was copied, and nothing waited for the GPU.");
  const cells = (row) => [
    metered(`${(1e3 * row.blocked_seconds).toLocaleString("en-US", { maximumFractionDigits: 1 })} ms`, row.blocked_seconds / rows[0].blocked_seconds),
    number(row.count),
    row.direction && size(row.bytes),
    DIRECTIONS[row.direction] ?? "wait",
    row.phase,
    row.active_steps == null ? "?" : number(row.active_steps),
    placeAndText({ ...row, place: row.place + (row.via ? ` [${row.via}]` : "") }),
  ];
  return [
    note("For the whole run. They cost the time in which Python is blocked."),
    table(">>><<>~", ["blocked", "count", "bytes", "what", "phase", "in steps", "line"], rows.map(cells)),
    more > 0 && note(`${count(more, "lesser row")} are in `, code("merge --format json"), "."),
  ];
}

function traffic(estimate) {
  const rows = estimate[state.traffic];
  const total = sum(rows.map(([read, written]) => read + written));
  const cells = ([read, written, what]) =>
    [metered(percent(read + written, total), (read + written) / total), size(read), size(written), what.name ?? placeAndText(what)];
  const choices = ["line", "module", "operator"].map((by) => [by, `by ${by}`]);
  return [
    note(`About ${size(total)} read and written in step ${number(estimate.step)}, estimated from tensor sizes. Backward is booked to its forward line.`),
    tabs(choices, state.traffic, (by) => update({ traffic: by })),
    el("div", { class: "long" }, table(">>>~", ["share", "read", "written", state.traffic], rows.map(cells))),
  ];
}

function activity(ranges) {
  const share = (value) => (value == null ? "?" : metered(`${value.toFixed(0)}%`, value / 100));
  const rate = (bytes) => (bytes == null ? "?" : `${size(bytes)}/s`);
  const cells = (range) => [
    stepRange(range.first_step, range.last_step + 1),
    share(range.gpu_utilization), share(range.memory_utilization),
    rate(range.pcie_in_bytes_per_s), rate(range.pcie_out_bytes_per_s), "",
  ];
  return table("<>>>>~", ["", "busy", "memory busy", "PCIe in", "PCIe out", ""], ranges.map(cells));
}

function hostSection() {
  const [stages, host] = [part(rank().host_timeline), part(rank().host_memory)];
  const omitted = [rank().host_timeline, rank().host_memory].includes(OMITTED);
  if (!stages && !host) return omitted ? leftOut() : note("Host memory was not sampled.");
  const [stage, stageTabs] = stages ? chooseStage(stages) : [];
  const limit = { bytes: host?.cgroup_limit_bytes ?? Infinity, label: "the cgroup's limit" };
  return [
    note("RSS counts shared pages in every process. PSS divides them, so it can be summed. Samples are a second or more apart."),
    stageTabs,
    stage && stepChart({ stage, lines: HOST_LINES, limit, view: state.host, height: 190, label: "Host memory by step" }),
    host && hostTable(host),
    omitted && leftOut(),
  ];
}

function hostTable(host) {
  const row = (name, { rss_bytes, pss_bytes, private_bytes, shared_bytes, open_descriptors }) =>
    [name, ...[rss_bytes, pss_bytes, private_bytes, shared_bytes].map(size), number(open_descriptors), ""];
  const of = (name, used, limit) => limit != null && `${name}: ${size(used)} of ${size(limit)}. `;
  return [
    table("<>>>>>~", ["at its highest", "RSS", "PSS", "private", "shared memory", "open files", ""],
      [row("the rank", host), ...host.workers.map((worker) => row(`worker ${worker.pid}`, worker))]),
    note(
      host.more_workers > 0 && `And ${count(host.more_workers, "smaller worker")}. `,
      host.pinned_bytes != null && `Pinned: ${size(host.pinned_bytes)}. `,
      of("/dev/shm", host.shm_used_bytes, host.shm_limit_bytes),
      of("Cgroup", host.cgroup_used_bytes, host.cgroup_limit_bytes),
    ),
  ];
}
