// The stepper. Tokens are rows of the packed embedding: the symbols, then the prompt, then the suffix.

const model = DATA.model && new Model(DATA.model), symbols = DATA.alphabet.length;
const joined = DATA.alphabet.every((symbol) => [...symbol].length === 1);
let word = [], steps = [];

const spell = (numbers) => numbers.map((n) => DATA.alphabet[n]).join(joined ? "" : " ");
const run = (past, tokens) => tokens.reduce((done, token) => [...done, model.step(model.row(model.tokens, token), done)], past);

function parse(text) {
  const longestFirst = range(0, symbols).sort((a, b) => DATA.alphabet[b].length - DATA.alphabet[a].length), numbers = [];
  while (text) {
    const symbol = longestFirst.find((n) => text.startsWith(DATA.alphabet[n]));
    if (symbol === undefined && !" ,".includes(text[0])) throw new Error(`"${text}" does not start with a symbol.`);
    if (symbol !== undefined) numbers.push(symbol);
    text = text.slice(symbol === undefined ? 1 : DATA.alphabet[symbol].length);
  }
  return numbers;
}

function choose(numbers, typed = false) {
  if (numbers.length > DATA.length) return void (byId("status").textContent = `Here a prefix has up to ${DATA.length} symbols.`);
  if (model) {
    const shared = numbers.findIndex((symbol, n) => symbol !== word[n]), kept = shared < 0 ? numbers.length : shared;
    steps = run(steps.slice(0, DATA.prompt.length + kept), numbers.slice(kept));
  }
  word = numbers;
  if (!typed) byId("prefix").value = spell(word);
  byId("position").max = word.length;
  show(word.length);
}

function show(position) {
  byId("position").value = position = Math.min(Math.max(position, 0), word.length);
  const prefix = word.slice(0, position), state = prefix.reduce((s, symbol) => DATA.delta[s][symbol], 0);
  byId("status").textContent = `After ${spell(prefix) || "the empty word"}: state s${state}, labelled ${DATA.labels[state]}.`;
  for (const part of byId("diagram").querySelectorAll(".node, .edge")) {
    part.classList.toggle("current", part.id === `state-${state}` || part.id.startsWith(`arrow-${state}-`));
  }
  if (!model) return;
  const past = steps.slice(0, DATA.prompt.length + position), answer = run(past, range(symbols + DATA.prompt.length, DATA.suffix));
  byId("live").hidden = !past.length;
  if (!past.length) return;
  showDistribution(softmax(answer.at(-1).logits), DATA.typical[state]);
  showAttention(past.at(-1).attention, [...DATA.prompt, ...prefix.map((n) => DATA.alphabet[n])]);
  const cloud = DATA.clouds.find((c) => c.states.includes(state));
  if (!cloud) return;
  const later = position < DATA.length ? run(past, [cloud.symbol]).at(-1) : null;
  byId("now").replaceChildren(scatter("Prefixes now: PCA of the last layer, by state", cloud, cloud.now, past.at(-1)));
  byId("later").replaceChildren(scatter(`After one more ${DATA.alphabet[cloud.symbol]}, by the state they had`, cloud, cloud.later, later));
}

function showDistribution(chances, typical) {
  const bar = (p, colour) => make("td", { "data-p": p, class: "bar", style: `--p:${100 * p}%;--c:${colour}55` }, p === undefined ? "-" : p.toFixed(3));
  const shown = range(0, chances.length).sort((a, b) => chances[b] - chances[a]).slice(0, 10).sort((a, b) => a - b);
  const head = make("tr", {}, ...["Output", "Model", "Automaton: mean in this state"].map((text) => make("th", {}, text)));
  const rows = shown.map((n) => make("tr", {}, make("td", {}, DATA.outputs[n]), bar(chances[n], COLOURS[0]), bar(typical?.[n], COLOURS[1])));
  byId("distribution").replaceChildren(make("table", {}, head, ...rows));
}

function showAttention(blocks, names) {
  const cell = (w) => make("td", { title: w.toFixed(3), "aria-label": w.toFixed(2), style: `background:rgba(11,98,164,${w.toFixed(2)})` });
  const rows = blocks.flatMap((heads, b) => heads.map((weights, h) => make("tr", {}, make("th", {}, `${b}.${h}`), ...weights.map(cell))));
  const head = make("tr", {}, ...["Head", ...names].map((name) => make("th", {}, name)));
  byId("attention").replaceChildren(make("table", { class: "heat" }, head, ...rows));
}

function scatter(title, cloud, view, step) {
  const series = cloud.states.map((state, n) => ({
    name: `s${state}`, kind: "dots", colour: COLOURS[n % COLOURS.length], points: view.points.filter((_, i) => cloud.colour[i] === state),
  }));
  const place = step && view.axes.map((axis) => axis.reduce((sum, a, i) => sum + a * (step.residual[i] - view.mean[i]), 0));
  return chart(title, [...series.filter((s) => s.points.length), ...(step ? [{ name: "your prefix", kind: "ring", colour: "#111", points: [place] }] : [])]);
}

function randomWord() {
  const numbers = [];
  for (let state = 0; numbers.length < Math.min(DATA.length, 10); state = DATA.delta[state][numbers.at(-1)]) {
    const live = range(0, symbols).filter((symbol) => DATA.live[DATA.delta[state][symbol]]);
    if (!live.length) break;
    numbers.push(live[Math.floor(Math.random() * live.length)]);
  }
  return numbers;
}

byId("prefix").oninput = (event) => {
  try {
    choose(parse(event.target.value), true);
  } catch (error) {
    byId("status").textContent = error.message;
  }
};
for (const n of range(0, Math.min(symbols, 16))) {
  byId("symbols").appendChild(make("button", { "aria-label": `Add ${DATA.alphabet[n]}` }, DATA.alphabet[n])).onclick = () => choose([...word, n]);
}
byId("random").onclick = () => choose(randomWord());
byId("wrong").hidden = !DATA.example;
byId("wrong").onclick = () => choose(DATA.example.map((symbol) => DATA.alphabet.indexOf(symbol)));
byId("back").onclick = () => show(+byId("position").value - 1);
byId("next").onclick = () => show(+byId("position").value + 1);
byId("position").oninput = () => show(+byId("position").value);
byId("live").hidden = !model;
if (model) steps = run([], range(symbols, DATA.prompt.length));
choose(randomWord());

const shares = (sampled) => DATA.agreement.filter((row) => (row.samples !== null) === sampled).map((row) => [row.length, row.share]);
byId("agreement").append(chart("Share of words on which model and automaton agree", [
  { name: "every word", kind: "dots", colour: COLOURS[0], points: [...range(0, DATA.exact + 1).map((n) => [n, 1]), ...shares(false)] },
  { name: "sampled", kind: "dots", colour: COLOURS[1], points: shares(true) },
].filter((s) => s.points.length), { x: "word length", frame: [[0, 0.95], [1, 1]] }));
