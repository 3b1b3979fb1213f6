// The step that is shown and the trajectory that is selected, and all that changes them.

const $ = (id) => document.getElementById(id);
const [slider, playButton, tree, scroller] = ["step", "play", "tree", "scroller"].map($);
const rowOf = (lane) => tree.querySelector(`.lane[data-id="${lane.id}"]`);
const now = () => slider.valueAsNumber;
const previousPrune = () => prunes.findLast((step) => step < now());
const nextPrune = () => prunes.find((step) => step > now());

let selected = null;
let timer = null;

// scrollIntoView() would move the whole page too. `cover` is what is stuck to the top of the pane.
function reveal(target, pane, cover) {
  const box = target.getBoundingClientRect();
  const hiddenBelow = box.bottom + 4 - (pane.getBoundingClientRect().top + pane.clientHeight);
  pane.scrollTop += Math.min(Math.max(0, hiddenBelow), box.top - cover.getBoundingClientRect().bottom);
}

function showSelected() {
  const item = card(selected, now());
  item.className = "selected";
  $("selected").replaceChildren(item);
  const news = item.querySelector("mark, .remasked");
  if (news) reveal(news, $("selected"), item.querySelector(".events"));
  for (const button of $("history").children) button.ariaCurrent = Number(button.dataset.step) === now();
}

function show(stepNumber) {
  slider.value = stepNumber;
  const step = trace[now() - 1];
  $("trajectories").replaceChildren(...cardsAt(step.step, selected));
  $("decisions").textContent = decisionsAt(step);
  $("status").textContent =
    `Step ${step.step} of ${trace.length} · ${step.stage} · width ${step.width} · entropy ${step.entropy.toFixed(2)}`;
  for (const end of ["x1", "x2"]) $("cursor").setAttribute(end, `${x[step.step]}%`);
  $("previous-prune").ariaDisabled = !previousPrune();
  $("next-prune").ariaDisabled = !nextPrune();
  if (selected) showSelected();
}

function pause() {
  clearInterval(timer);
  timer = null;
  playButton.textContent = "Play";
}

function play() {
  if (now() === trace.length) show(1);
  playButton.textContent = "Pause";
  const milliseconds = Math.min(900, Math.max(60, 15000 / trace.length));
  timer = setInterval(() => {
    show(now() + 1);
    if (now() === trace.length) pause();
  }, milliseconds);
}

function goTo(step) {
  if (step === undefined) return;
  pause();
  show(step);
}

function goToPrune(step) {
  goTo(step);
  if (step) $("trajectories").scrollTop = 0;
}

function select(lane) {
  selected = lane;
  for (const row of tree.querySelectorAll(".lane")) {
    row.ariaSelected = row.classList.toggle("selected", Number(row.dataset.id) === lane?.id);
    // The tree is one stop for Tab, however many lanes it has.
    if (lane) row.tabIndex = row.ariaSelected === "true" ? 0 : -1;
  }
  $("reader").hidden = !lane;
  $("selected").replaceChildren();
  $("history").replaceChildren(...(lane ? historyButtons(lane) : []));
  if (lane) reveal(rowOf(lane).querySelector(".target"), scroller, $("axis"));
  // One that does not exist at this step is shown at its last, where there is most to read.
  show(!lane || isListed(lane, now()) ? now() : lane.events.at(-1).step);
}

function pickWithKey(row, offset) {
  const lane = lanes[lanes.indexOf(laneOf.get(Number(row.dataset.id))) + offset];
  if (!lane) return;
  select(lane);
  rowOf(lane).focus({ preventScroll: true });
}

function actionOf({ key, shiftKey, target }) {
  const row = target.closest(".lane");
  const offset = { ArrowUp: -1, ArrowDown: 1, Enter: 0, " ": 0 }[key];
  if (row && offset !== undefined) return () => pickWithKey(row, offset);
  return {
    ArrowLeft: () => (shiftKey ? goToPrune(previousPrune()) : goTo(now() - 1)),
    ArrowRight: () => (shiftKey ? goToPrune(nextPrune()) : goTo(now() + 1)),
    Escape: () => select(null),
  }[key];
}

document.addEventListener("keydown", (event) => {
  const action = !(event.altKey || event.ctrlKey || event.metaKey) && actionOf(event);
  if (!action) return;
  event.preventDefault();
  action();
});

// Lanes, cards and voters name a trajectory. Scores, pauses and a history's buttons name a step.
document.addEventListener("click", ({ target }) => {
  const lane = laneOf.get(Number(target.closest("[data-id]")?.dataset.id));
  const isCopying = target.closest("li") && !getSelection().isCollapsed;
  const step = target.closest("[data-step]")?.dataset.step;
  if (lane && !isCopying && !target.closest("#reader")) select(lane);
  goTo(step);
  if (lane && target.closest("#vote")) {
    goTo(lane.events.at(-1).step);
    document.querySelector("nav").scrollIntoView();
  }
});

playButton.addEventListener("click", () => (timer === null ? play() : pause()));
slider.addEventListener("input", () => goTo(now()));
$("previous-prune").addEventListener("click", () => goToPrune(previousPrune()));
$("next-prune").addEventListener("click", () => goToPrune(nextPrune()));
$("close").addEventListener("click", () => select(null));

slider.value = prunes[0] ?? trace.length;
select(lanes.length === 1 ? lanes[0] : null);
