// The changes that would lower the peak, each with what it saves and the code to type.

const snippet = (lines) => el("pre", { class: "snippet" }, lines.join("\n"));

function planSection() {
  const { plan } = summary;
  if (!plan || plan.options.length + plan.notes.length === 0) return null;
  const row = (option) => [
    el("details", {}, el("summary", {}, code(option.changes)), snippet(option.code)),
    option.peak,
    metered(option.saves, option.weight / plan.peak),
    option.training,
    option.cost,
  ];
  return [
    plan.notes.map((text) => el("p", {}, prose(text))),
    plan.options.length > 0 && [
      table("~>>~~", ["Change", "Peak", `Saves, of ${size(plan.peak)}`, "Training", "Cost"], plan.options.map(row)),
      note(`These are rank ${plan.rank}'s figures on ${plan.device}. Open a change for its code. Savings do not add up: `, code("lightning-memprof plan --fit SIZE"), " chooses a combination."),
    ],
  ];
}
