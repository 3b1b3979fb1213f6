// What is said of each trajectory, and of the search, at a step.

const ORDER = ["kept", "forked", "pruned", "resumed", "running", "waiting", "finished", "paused", "never-resumed"];
const WAITING = "not paused: it sits out while others of its wave catch up for a prune";
const prunes = trace.filter((step) => step.scores.length).map((step) => step.step);

// The events of this step, or else what still holds.
function statesAt(lane, step) {
  if (step < lane.born) return [{ kind: "unborn", reason: `it forks from #${lane.parent} after step ${lane.born}` }];
  const events = lane.events.filter((event) => event.step === step);
  if (events.length) return events;
  const kind = lane.spans.find((span) => step <= span.end)?.kind;
  if (kind === "running") return [{ kind }];
  if (kind === "waiting") return [{ kind, reason: WAITING }];
  return [lane.events.findLast((event) => event.step < step)];
}

function label(lane, { kind, score }) {
  if (kind === "forked") return `fork of ${lane.parent}`;
  if (kind === "unborn") return "not yet forked";
  return typeof score === "number" ? `${kind} ${score.toFixed(2)}` : kind.replace("-", " ");
}

function card(lane, step) {
  const states = statesAt(lane, step).map((state) => {
    const style = state.kind === "never-resumed" ? "paused" : state.kind;
    return element("p", "reason", element("span", `badge ${style}`, label(lane, state)), " ", state.reason ?? "");
  });
  const item = element("li", "", element("span", "id", `#${lane.id}`), element("div", "events", ...states));
  item.dataset.id = lane.id;
  if (step >= lane.born) item.append(textAt(lane, step));
  const scored = trace[step - 1].scores.find(({ id }) => id === lane.id);
  if (scored) item.append(element("div", "text guess", scored.text));
  return item;
}

function isListed(lane, step) {
  const fate = lane.events.at(-1);
  return lane.born <= step && (fate.kind !== "pruned" || step <= fate.step);
}

// What a prune or a quorum has just decided comes first.
function cardsAt(step, except) {
  const places = lanes
    .filter((lane) => lane !== except && isListed(lane, step))
    .map((lane) => {
      const [{ kind, score, step: since }] = statesAt(lane, step);
      const isNews = since === step && kind !== "finished" && kind !== "never-resumed";
      return { lane, place: ORDER.indexOf(kind) + (isNews ? 0 : ORDER.length), score: isNews ? (score ?? 0) : 0 };
    });
  places.sort((a, b) => a.place - b.place || b.score - a.score || a.lane.id - b.lane.id);
  return places.map(({ lane }) => card(lane, step));
}

function historyButtons(lane) {
  return lane.events.map((event) => {
    const button = element("button", "", `step ${event.step}: ${label(lane, event)}`);
    button.dataset.step = event.step;
    return button;
  });
}

function decisionsAt({ step, scores, forks, paused, resumed, vote }) {
  const kept = scores.filter((scored) => scored.kept);
  const pruned = scores.filter((scored) => !scored.kept);
  const groups = { kept, pruned, forked: forks, resumed, [resumed ? "still paused" : "paused"]: paused };
  const counts = Object.entries(groups).flatMap(([name, own]) => (own?.length ? `${own.length} ${name}` : []));
  return [
    scores.length && `Prune ${prunes.indexOf(step) + 1} of ${prunes.length}:`,
    vote && `The search ${step === trace.length ? "stops" : "goes on"}: ${vote.standing}.`,
    counts.length && `${counts.join(", ")}.`,
  ].filter(Boolean).join(" ");
}
