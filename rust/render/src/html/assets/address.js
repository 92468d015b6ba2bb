// Keeps the chosen rank, device, stage and section in the page's address, so that a reload or a copy opens on them.

function saveAddress() {
  const chosen = { rank: state.rank, device: state.device > 0 ? device().device : null, stage: state.segment, section: state.section };
  const known = Object.entries(chosen).filter(([, value]) => value != null);
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history.replaceState(null, "", `#${new URLSearchParams(known)}`);
}

async function openAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  const whole = (name) => (/^\d+$/.test(wanted.get(name)) ? +wanted.get(name) : null);
  const section = SECTIONS.find(({ id }) => id === wanted.get("section"))?.id;
  history.scrollRestoration = "manual";
  state.segment = whole("stage");
  await chooseRank(ranks.has(whole("rank")) ? whole("rank") : job.first);
  const index = rank().devices.findIndex((each) => each.device === wanted.get("device"));
  if (index > 0) update({ device: index });
  if (section) goTo(section);
}

/** The section is the one under the toolbar. The last few cannot get there, and stay chosen while they are in view. */
function followScroll() {
  const edge = document.getElementById("toolbar").offsetHeight + 24;
  const box = (id) => document.getElementById(id).getBoundingClientRect();
  const isAtTheEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - 2;
  if (isAtTheEnd && state.section && box(state.section).top >= 0) return;
  state.section = SECTIONS.findLast(({ id }) => box(id).height > 0 && box(id).top <= edge)?.id ?? null;
  saveAddress();
}
