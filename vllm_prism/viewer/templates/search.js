"use strict";

const { report, x, controlTokens } = JSON.parse(document.getElementById("search").textContent);
const { trace } = report;
const candidates = new Map(report.candidates.map((candidate) => [candidate.id, candidate]));
const controls = new Set(controlTokens);
const [slider, playButton, list] = ["step", "play", "trajectories"].map((id) => document.getElementById(id));

const MAX_TRAILING_MASKS = 16;
const ORDER = ["kept", "forked", "running", "finished", "paused", "dropped"];
let selected = null;
let timer = null;

// Strings passed to append() become text nodes, so nothing that a model wrote is read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Every trajectory that is alive, finished or being pruned at this step.
function replay(stepNumber) {
  const states = new Map();
  for (const step of trace.slice(0, stepNumber)) {
    for (const state of states.values()) {
      if (state.status === "dropped") states.delete(state.id);
      const status = state.status === "finished" ? "finished" : "paused";
      Object.assign(state, { status, changed: [], remasked: [], scored: null });
    }
    for (const { id, commits, finished } of step.trajectories) {
      const tokens = states.get(id)?.tokens ?? new Map(trace[0].fixed);
      for (const [position, token] of commits) tokens.set(position, token);
      const changed = commits.map(([position]) => position);
      states.set(id, { id, tokens, changed, remasked: [], status: finished ? "finished" : "running" });
    }
    for (const scored of step.scores) {
      Object.assign(states.get(scored.id), { scored, status: scored.kept ? "kept" : "dropped" });
    }
    for (const { parent, child, remasked } of step.forks) {
      const tokens = new Map(states.get(parent).tokens);
      for (const position of remasked) tokens.delete(position);
      states.set(child, { id: child, parent, tokens, changed: [], remasked, status: "forked" });
    }
  }
  return [...states.values()];
}

function canvas({ id, tokens, changed, remasked, status }) {
  // Its text has whole characters where tokens split them, and nothing from past its end.
  if (status === "finished") return [candidates.get(id).text];
  const length = report.settings.max_tokens;
  const used = Math.max(-1, ...tokens.keys(), ...remasked) + 1;
  const shown = Math.max(used, Math.min(length, used + MAX_TRAILING_MASKS));
  const pieces = Array.from({ length: shown }, (_, position) => {
    const token = tokens.get(position);
    if (token === undefined) return element("span", remasked.includes(position) ? "mask remasked" : "mask");
    const piece = controls.has(token) ? Object.assign(element("span", "control", "¶"), { title: token }) : token;
    return changed.includes(position) ? element("mark", "", piece) : piece;
  });
  return shown < length ? [...pieces, element("span", "more", ` +${length - shown}`)] : pieces;
}

function label({ id, status, scored, parent }) {
  if (scored) return `${scored.kept ? "kept" : "pruned"} ${scored.score.toFixed(2)}`;
  if (status === "finished") return `finished ${candidates.get(id).score.toFixed(2)}`;
  return status === "forked" ? `fork of ${parent}` : status;
}

function card(state) {
  const item = element(
    "li",
    state.id === selected ? "selected" : "",
    element("span", "id", state.id),
    element("span", `badge ${state.status}`, label(state)),
    element("div", "text canvas", ...canvas(state)),
  );
  if (state.scored) item.append(element("div", "text guess", state.scored.text));
  item.dataset.id = state.id;
  return item;
}

function show(stepNumber) {
  slider.value = stepNumber;
  const step = trace[slider.valueAsNumber - 1];
  const rank = (state) => ORDER.indexOf(state.status);
  const states = replay(step.step).sort((a, b) => rank(a) - rank(b) || a.id - b.id);
  list.replaceChildren(...states.map(card));
  document.getElementById("cursor").setAttribute("transform", `translate(${x[step.step]})`);
  document.getElementById("status").textContent =
    `Step ${step.step} of ${trace.length} · ${step.stage} · width ${step.width} · entropy ${step.entropy.toFixed(2)}`;
}

function pause() {
  clearInterval(timer);
  timer = null;
  playButton.textContent = "Play";
}

function play() {
  if (slider.valueAsNumber === trace.length) show(1);
  playButton.textContent = "Pause";
  const milliseconds = Math.min(900, Math.max(60, 15000 / trace.length));
  timer = setInterval(() => {
    show(slider.valueAsNumber + 1);
    if (slider.valueAsNumber === trace.length) pause();
  }, milliseconds);
}

// Moves to the nearest step at which the trajectory can be seen.
function select(lane) {
  selected = Number(lane.dataset.id);
  document.querySelector(".lane.selected")?.classList.remove("selected");
  lane.classList.add("selected");
  const moves = trace.filter(
    (step) => step.trajectories.some(({ id }) => id === selected) || step.forks.some(({ child }) => child === selected),
  );
  const isShown = replay(slider.valueAsNumber).some(({ id }) => id === selected);
  show(isShown ? slider.value : Math.min(Math.max(slider.value, moves[0].step), moves.at(-1).step));
  list.scrollTop = list.querySelector(".selected").offsetTop;
}

playButton.addEventListener("click", () => (timer === null ? play() : pause()));
slider.addEventListener("input", () => {
  pause();
  show(slider.value);
});
for (const lane of document.querySelectorAll(".lane")) lane.addEventListener("click", () => select(lane));

show((trace.find((step) => step.scores.length) ?? trace.at(-1)).step);
