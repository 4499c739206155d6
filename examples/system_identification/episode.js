// One episode: the system, the Bayes estimate by recursive least squares, and the model.

const model = new Model(DATA.model), embedding = { weight: model.tokens, bias: new Float64Array(model.width) };
const NUDGE = 1e-5;

const gaussian = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const minus = (a, b) => a.map((value, i) => value - b[i]);
const times = (matrix, z) => matrix.map((row) => dot(row, z));
const distance = (a, b) => Math.hypot(...minus(a.flat(), b.flat()));
const run = (input, cache) => model.step(affine(embedding, input), cache);

function newEpisode() {
  return {
    theta: [0, 1].map(() => DATA.prior.map((spread) => spread * gaussian())),
    state: [gaussian(), gaussian()],
    estimate: [[0, 0, 0], [0, 0, 0]],
    covariance: DATA.prior.map((spread, i) => DATA.prior.map((_, j) => (i === j ? spread ** 2 : 0))),
    cache: [],
    steps: [],
  };
}

function advance(episode) {
  const { theta, estimate, covariance, cache } = episode, input = [...episode.state, gaussian()];
  const now = run(input, cache), predicted = [...now.logits];
  const nudged = input.map((_, j) => run(input.map((value, i) => value + (i === j) * NUDGE), cache).logits);
  const jacobian = predicted.map((value, row) => nudged.map((moved) => (moved[row] - value) / NUDGE));
  const clean = times(theta, input), bayes = times(estimate, input);
  episode.state = clean.map((value) => value + DATA.noise * gaussian());
  episode.steps.push({ input, predicted, jacobian, bayes, estimate, clean, following: episode.state });
  cache.push(now);

  const spread = times(covariance, input), variance = dot(input, spread) + DATA.noise ** 2;
  episode.estimate = estimate.map((row, r) => row.map((value, j) => value + (spread[j] * (episode.state[r] - bayes[r])) / variance));
  episode.covariance = covariance.map((row, i) => row.map((value, j) => value - (spread[i] * spread[j]) / variance));
}

// The prediction at that step, with the donor's keys and values in the blocks that are chosen.
function swapped(episode, donor, step, isChosen) {
  const mixed = (t, part) => episode.cache[t][part].map((own, block) => (isChosen(block) ? donor.cache[t][part][block] : own));
  return [...run(episode.steps[step].input, range(0, step).map((t) => ({ keys: mixed(t, "keys"), values: mixed(t, "values") }))).logits];
}
