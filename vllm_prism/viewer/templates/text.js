// A trajectory's text at a step.
"use strict";

const { report, lanes, x, controlTokens } = JSON.parse(document.getElementById("search").textContent);
const { trace } = report;
const byId = (items) => new Map(items.map((item) => [item.id, item]));
const [laneOf, candidateOf] = [lanes, report.candidates].map(byId);
const movesAt = new Map(trace.map((step) => [step.step, byId(step.trajectories)]));
const forkOf = new Map(trace.flatMap((step) => step.forks).map((fork) => [fork.child, fork]));
const controls = new Set(controlTokens);

const MAX_TRAILING_MASKS = 16;

// Strings passed to append() become text nodes, so nothing that a model wrote is read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// By position, with holes for masks.
function tokensAt(lane, step) {
  const fork = forkOf.get(lane.id);
  const tokens = fork ? tokensAt(laneOf.get(fork.parent), lane.born) : [];
  if (fork) for (const position of fork.remasked) delete tokens[position];
  else for (const [position, token] of trace[0].fixed ?? []) tokens[position] = token;
  for (let number = lane.born + 1; number <= step; number++) {
    for (const [position, token] of movesAt.get(number).get(lane.id)?.commits ?? []) tokens[position] = token;
  }
  return tokens;
}

function unfinishedText(tokens, changed, remasked) {
  const length = report.settings.max_tokens;
  const shown = Math.max(tokens.length, Math.min(length, tokens.length + MAX_TRAILING_MASKS));
  const pieces = Array.from({ length: shown }, (_, position) => {
    const token = tokens[position];
    if (token === undefined) return element("span", remasked.includes(position) ? "mask remasked" : "mask");
    const piece = controls.has(token) ? Object.assign(element("span", "control", "¶"), { title: token }) : token;
    return changed.has(position) ? element("mark", "", piece) : piece;
  });
  return shown < length ? [...pieces, element("span", "more", ` +${length - shown}`)] : pieces;
}

// The text has whole characters where tokens split them, and nothing from past its end. So tokens are
// looked for in it, and those that are not found share what lies between those that are.
function finishedText(text, tokens, changed) {
  const pieces = [];
  let [done, slack, isGapNew] = [0, 0, false];
  const add = (piece, isNew) => pieces.push(isNew ? element("mark", "", piece) : piece);
  tokens.forEach((token, position) => {
    const gap = token ? text.slice(done, done + slack + token.length).indexOf(token) : -1;
    if (gap < 0) {
      if (!controls.has(token)) slack += token.length;
      isGapNew ||= changed.has(position);
      return;
    }
    add(text.slice(done, done + gap), isGapNew);
    add(token, changed.has(position));
    [done, slack, isGapNew] = [done + gap + token.length, 0, false];
  });
  add(text.slice(done), isGapNew);
  return pieces;
}

// A node for each token would take several times as long to lay out.
function joined(pieces) {
  const nodes = [];
  for (const piece of pieces) {
    if (typeof piece === "string" && typeof nodes.at(-1) === "string") nodes[nodes.length - 1] += piece;
    else nodes.push(piece);
  }
  return nodes;
}

function textAt(lane, step) {
  const tokens = tokensAt(lane, step);
  const changed = new Set(movesAt.get(step).get(lane.id)?.commits.map(([position]) => position));
  const pieces =
    candidateOf.has(lane.id) && step >= lane.events.at(-1).step
      ? finishedText(candidateOf.get(lane.id).text, tokens, changed)
      : unfinishedText(tokens, changed, step === lane.born ? forkOf.get(lane.id).remasked : []);
  return element("div", "text canvas", element("div", "", ...joined(pieces)));
}
