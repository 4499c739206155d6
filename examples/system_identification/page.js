// The controls and the plots. `seen` is the number of moves that the model has seen.

const [MODEL, BAYES, SWAPPED] = COLOURS, LAST = DATA.steps - 1, FIRST_SHOWN = 8;
const ACROSS = { x: "moves seen", isWhole: true };
let episode, donor, seen, timer = null;

function begin(step) {
  [episode, donor] = [newEpisode(), newEpisode()];
  goTo(step);
}

function goTo(step) {
  seen = Math.min(Math.max(step, 0), LAST);
  for (const one of [episode, donor]) while (one.steps.length <= seen) advance(one);
  if (seen === LAST) play(false);
  byId("status").textContent = `${seen} of ${LAST} moves seen`;
  byId("back").disabled = seen === 0;
  byId("step").disabled = seen === LAST;
  showPredictions();
  showEstimates();
  showSwap();
}

const along = (value) => episode.steps.slice(0, seen + 1).map((step, t) => [t, value(step)]);
const trace = (name, colour, value, kind) => [{ name, colour, kind, points: along(value) }, { colour, kind: "dots", size: 2, points: along(value) }];
// Bayes's line is dashed and on top, since the model's nearly covers it.
const both = (ofModel, ofBayes) => [...trace("model", MODEL, ofModel), ...trace("Bayes", BAYES, ofBayes, "dashed")];

function showPredictions() {
  byId("predictions").replaceChildren(...[0, 1].map((row) => chart(`Next state, coordinate ${row + 1}`, [
    { name: "what happened", colour: "var(--ink)", kind: "dots", size: 3, points: along((s) => s.following[row]) },
    ...both((s) => s.predicted[row], (s) => s.bayes[row]),
  ], { ...ACROSS, y: `x${row + 1}`, frame: [[0, 0], [LAST, 0]], sentence: "Where the two lines coincide, the model does as well as can be done." })));
}

function showEstimates() {
  const { theta } = episode, now = episode.steps[seen];
  const cell = (value) => make("td", { style: "text-align:right;width:2.6rem" }, value.toFixed(2));
  const header = () => make("tr", {}, make("td"), ...["x1", "x2", "u"].map((name) => make("th", { scope: "col", style: "text-align:right" }, name)));
  const line = (row, n) => make("tr", {}, make("th", { scope: "row" }, `next x${n + 1}`), ...row.map(cell));
  const matrix = (title, rows) => make("div", {}, make("h3", {}, title), make("table", {}, header(), ...rows.map(line)));
  byId("matrices").replaceChildren(matrix("True [A B]", theta), matrix("Bayes estimate", now.estimate), matrix("Model's Jacobian", now.jacobian));

  const usual = ({ mean, low, high }, colour) => [
    { colour, kind: "band", points: low.map((value, t) => [t, value, high[t]]) },
    { colour, width: 0.7, points: mean.map((value, t) => [t, value]) },
  ];
  const plot = (title, series, y, sentence, log = false) => chart(title, series, {
    ...ACROSS, y, log, sentence: `${sentence} Thin lines are means over many episodes, and bands hold the middle half of them.`,
  });
  const compared = (curves, ofModel, ofBayes) => [...usual(curves.bayes, BAYES), ...usual(curves.model, MODEL), ...both(ofModel, ofBayes)];
  const approach = [...usual(DATA.distances.model_to_bayes, MODEL), ...trace("this episode", MODEL, (s) => distance(s.jacobian, s.estimate))];
  const distances = compared(DATA.distances, (s) => distance(s.jacobian, theta), (s) => distance(s.estimate, theta));
  const errors = compared(DATA.errors, (s) => distance(s.predicted, s.clean) ** 2, (s) => distance(s.bayes, s.clean) ** 2);
  byId("errors").replaceChildren(
    plot("The Jacobian's distance from the Bayes estimate", approach, "distance", "At 0 the model applies the matrix that Bayes has inferred."),
    plot("Distance from the true [A B]", distances, "distance", "It falls as the evidence grows."),
    plot("Error of the prediction", errors, "squared error", "Against the next state without its noise.", true),
  );
}

function showSwap() {
  byId("swap").hidden = !seen;
  if (!seen) return void (byId("moved").textContent = "The cache is still empty. Take a step.");
  const own = episode.steps[seen].predicted, whole = swapped(episode, donor, seen, () => true);
  const mixed = swapped(episode, donor, seen, (block) => byId(`swap-${block}`).checked), way = minus(whole, own);
  const share = dot(minus(mixed, own), way) / dot(way, way);
  const remark = share < -0.005 ? " (backwards, away from the other episode's)" : share > 1.005 ? " (past the other episode's)" : "";
  byId("moved").replaceChildren("Share moved in this episode: ", make("b", { "data-share": share }, share.toFixed(2)), remark);
  byId("swap").replaceChildren(chart("The prediction, with each cache", [
    { colour: "var(--faint)", kind: "dashed", width: 1, points: [own, whole] },
    { name: "its own", colour: MODEL, kind: "dots", size: 4, points: [own] },
    { name: "the other episode's", colour: BAYES, kind: "dots", size: 4, points: [whole] },
    { name: "mixed, as chosen", colour: SWAPPED, kind: "ring", points: [mixed] },
  ], { x: "x1", y: "x2", sentence: "One episode is noisy. The table below has the share over many." }));
}

function play(on) {
  clearInterval(timer);
  if (on && seen === LAST) begin(0);
  timer = on ? setInterval(() => goTo(seen + 1), 350) : null;
  byId("play").textContent = on ? "Pause" : "Play";
}

byId("new").onclick = () => begin(0);
byId("back").onclick = () => (play(false), goTo(seen - 1));
byId("step").onclick = () => (play(false), goTo(seen + 1));
byId("play").onclick = () => play(timer === null);
for (const box of document.querySelectorAll("[type=checkbox]")) box.onchange = showSwap;
begin(FIRST_SHOWN);
