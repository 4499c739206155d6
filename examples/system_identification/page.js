// One episode at a time: the system, the Bayes estimate by recursive least squares, and the model.

const model = new Model(DATA.model), embedding = { weight: model.tokens, bias: new Float64Array(model.width) };
const [MODEL, BAYES] = COLOURS, NUDGE = 1e-5;
let episode, timer = null;

const gaussian = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const times = (matrix, z) => matrix.map((row) => dot(row, z));
const distance = (a, b) => Math.hypot(...a.flat().map((value, i) => value - b.flat()[i]));

function newEpisode() {
  episode = {
    theta: [0, 1].map(() => DATA.prior.map((spread) => spread * gaussian())),
    state: [gaussian(), gaussian()],
    estimate: [[0, 0, 0], [0, 0, 0]],
    covariance: DATA.prior.map((spread, i) => DATA.prior.map((_, j) => (i === j ? spread ** 2 : 0))),
    cache: [],
    steps: [],
  };
  advance();
}

function advance() {
  if (episode.steps.length === DATA.steps) return play(false);
  const { theta, estimate, covariance, cache } = episode, input = [...episode.state, gaussian()];
  const run = (z) => model.step(affine(embedding, z), cache), now = run(input), predicted = [...now.logits];
  const nudged = input.map((_, j) => run(input.map((value, i) => value + (i === j) * NUDGE)).logits);
  const jacobian = predicted.map((value, row) => nudged.map((moved) => (moved[row] - value) / NUDGE));
  const clean = times(theta, input), bayes = times(estimate, input);
  episode.state = clean.map((value) => value + DATA.noise * gaussian());
  episode.steps.push({ input, predicted, jacobian, bayes, estimate, clean, following: episode.state });
  cache.push(now);

  const spread = times(covariance, input), variance = dot(input, spread) + DATA.noise ** 2;
  episode.estimate = estimate.map((row, r) => row.map((value, j) => value + (spread[j] * (episode.state[r] - bayes[r])) / variance));
  episode.covariance = covariance.map((row, i) => row.map((value, j) => value - (spread[i] * spread[j]) / variance));
  show();
}

function show() {
  const { steps, theta } = episode, last = steps.at(-1);
  const along = (value) => steps.map((step, t) => [t, value(step)]), options = { x: "step", frame: [[0, 0], [DATA.steps - 1, 0]] };
  byId("status").textContent = `${steps.length} of ${DATA.steps} steps`;
  const trace = (name, colour, value) => [{ name, colour, points: along(value) }, { colour, kind: "dots", size: 1.5, points: along(value) }];
  byId("predictions").replaceChildren(...[0, 1].map((row) => chart(`Next state, coordinate ${row + 1}`, [
    { name: "what happened", colour: "#222", kind: "dots", size: 3, points: along((s) => s.following[row]) },
    ...trace("Bayes", BAYES, (s) => s.bayes[row]),
    ...trace("model", MODEL, (s) => s.predicted[row]),
  ], options)));

  const matrix = (title, rows) => make("div", {}, make("h3", {}, title), make("table", {}, ...rows.map((row) =>
    make("tr", {}, ...row.map((value) => make("td", { style: "text-align:right;width:2.6rem" }, value.toFixed(2)))))));
  byId("matrices").replaceChildren(matrix("True [A B]", theta), matrix("Bayes estimate", last.estimate), matrix("Model's Jacobian", last.jacobian));

  const usual = ({ mean, low, high }, colour) => [
    { colour, kind: "band", points: low.map((value, t) => [t, value, high[t]]) },
    { colour, width: 0.7, points: mean.map((value, t) => [t, value]) },
  ];
  const compared = (title, log, curves, ofModel, ofBayes) => chart(title, [
    ...usual(curves.bayes, BAYES), ...usual(curves.model, MODEL), ...trace("Bayes", BAYES, ofBayes), ...trace("model", MODEL, ofModel),
  ], { x: "step", log });
  byId("errors").replaceChildren(
    compared("Squared error against the noise-free state", true, DATA.errors, (s) => distance(s.predicted, s.clean) ** 2, (s) => distance(s.bayes, s.clean) ** 2),
    compared("Distance from the true [A B]", false, DATA.distances, (s) => distance(s.jacobian, theta), (s) => distance(s.estimate, theta)),
  );
}

function play(on) {
  clearInterval(timer);
  if (on && episode.steps.length === DATA.steps) newEpisode();
  timer = on ? setInterval(advance, 350) : null;
  byId("play").textContent = on ? "Pause" : "Play";
}

byId("new").onclick = newEpisode;
byId("step").onclick = advance;
byId("play").onclick = () => play(timer === null);
newEpisode();
