// The stepper: holds the current word and position, and runs the automaton and the model on that prefix.
// A token is a row of the packed embedding, which lists the symbols, then the prompt, then the suffix.

const model = DATA.model && new Model(DATA.model), symbols = DATA.alphabet.length;
const isJoined = DATA.alphabet.every((symbol) => [...symbol].length === 1);
const MAX_BUTTONS = 16, RANDOM_LENGTH = 10;
const listed = DATA.alphabet.slice(0, MAX_BUTTONS).join(", ") + (symbols > MAX_BUTTONS ? ` and ${symbols - MAX_BUTTONS} more` : "");
let word = [], position = 0, steps = [];

const spell = (numbers) => numbers.map((n) => DATA.alphabet[n]).join(isJoined ? "" : " ");
const numbered = (names) => names.map((name) => DATA.alphabet.indexOf(name));
const run = (past, tokens) => tokens.reduce((done, token) => [...done, model.step(model.row(model.tokens, token), done)], past);
const stateOf = ({ start, delta }, prefix) => prefix.reduce((state, symbol) => delta[state][symbol], start);

function parse(text) {
  const longestFirst = range(0, symbols).sort((a, b) => DATA.alphabet[b].length - DATA.alphabet[a].length), numbers = [];
  while (text) {
    const symbol = longestFirst.find((n) => text.startsWith(DATA.alphabet[n]));
    if (symbol === undefined && !" ,".includes(text[0])) throw new Error(`"${text}" does not start with a symbol. The symbols are ${listed}.`);
    if (symbol !== undefined) numbers.push(symbol);
    text = text.slice(symbol === undefined ? 1 : DATA.alphabet[symbol].length);
  }
  return numbers;
}

function say(text, isOdd) {
  byId("status").textContent = text;
  byId("status").classList.toggle("differs", isOdd);
}

// Marks a state in the diagram, or none for null, and hides the panels until `show` has filled them.
function reset(state) {
  for (const part of document.querySelectorAll("#diagram :is(.node, .edge)")) {
    part.classList.toggle("current", part.id === `state-${state}` || part.id.startsWith(`arrow-${state}-`));
  }
  for (const id of ["deciding", "output", "looks", "readings", "clouds"]) byId(id).hidden = true;
}

function refuse(reason) {
  reset(null);
  byId("read").value = "";
  say(reason, true);
}

function choose(numbers, read = numbers.length, isTyped = false) {
  if (numbers.length > DATA.length) return refuse(`Here a word has up to ${DATA.length} symbols.`);
  if (model) {
    const shared = numbers.findIndex((symbol, n) => symbol !== word[n]), kept = shared < 0 ? numbers.length : shared;
    steps = run(steps.slice(0, DATA.prompt.length + kept), numbers.slice(kept));
  }
  word = numbers;
  position = Math.min(Math.max(read, 0), word.length);
  if (!isTyped) byId("prefix").value = spell(word);
  Object.assign(byId("position"), { max: word.length, value: position });
  byId("read").value = `${position} of ${word.length} read`;
  if (location.protocol !== "about:") history.replaceState(null, "", `#word=${word.join(".")}&read=${position}`);  // a notebook's iframe has no URL
  show();
}

function show() {
  const prefix = word.slice(0, position), state = stateOf(DATA.automaton, prefix);
  reset(state);
  const [frame, current] = [byId("diagram"), byId(`state-${state}`)].map((part) => part?.getBoundingClientRect());
  if (current) byId("diagram").scrollLeft += current.x + current.width / 2 - frame.x - frame.width / 2;
  const isLive = DATA.automaton.live[state], past = model ? steps.slice(0, DATA.prompt.length + position) : [];
  if (!isLive) return say(forbidden(prefix), true);
  byId("readings").hidden = byId("deciding").hidden = !position || !DATA.summaries.length;
  showSummaries(prefix);
  // Without the live model, its label is known only on the listed wrong words.
  if (!past.length) return say(...verdict(prefix, DATA.wrongWords.find((one) => `${numbered(one.word)}` === `${prefix}`)?.got ?? null));

  const { logits } = run(past, range(symbols + DATA.prompt.length, DATA.suffix)).at(-1);
  say(...verdict(prefix, position || DATA.hasEmpty ? labelOf(logits) : null));
  byId("output").hidden = byId("looks").hidden = false;
  showOutputs(logits, DATA.typical[state]);
  showAttention(past.at(-1).attention, prefix.map((n) => DATA.alphabet[n]));
  const cloud = DATA.clouds.find((one) => one.states.includes(state));
  byId("clouds").hidden = !cloud;
  if (cloud) showClouds(cloud, past.at(-1), position < DATA.length ? run(past, [cloud.symbol]).at(-1) : null);
}

// Returns the status line, and whether it reports a disagreement. `own` is the model's label, or null.
function verdict(prefix, own) {
  const state = stateOf(DATA.automaton, prefix), start = `After ${spell(prefix) || "the empty word"}: state s${state}`;
  const theirs = [["the automaton", DATA.automaton], ["the expected one", DATA.expected]]
    .filter(([, machine]) => machine).map(([name, machine]) => [name, machine.labels[stateOf(machine, prefix)], machine.unscored])
    .filter(([, label]) => label !== null);
  if (!theirs.length) return [`${start}, which has no label.`, false];
  if (own === null) return [`${start}, where ${theirs.map(([name, label]) => `${name} gives "${label}"`).join(" and ")}.`, false];
  if (theirs.every(([, label, unscored]) => isSameLabel(without(own, unscored), label))) return [`${start}. The model and the automaton both give "${theirs[0][1]}".`, false];
  return [`${start}. They differ: the model gives "${own}", ${theirs.map(([name, label]) => `${name} gives "${label}"`).join(", ")}.`, true];
}

function forbidden(prefix) {
  const end = range(0, prefix.length + 1).find((n) => !DATA.automaton.live[stateOf(DATA.automaton, prefix.slice(0, n))]);
  const place = end > 1 ? `after ${spell(prefix.slice(0, end - 1))}` : "first";
  const cause = end ? `By the automaton, ${DATA.alphabet[prefix[end - 1]]} may not come ${place}.` : "The automaton allows no word.";
  return `${cause} Nothing is claimed about the model from there on.`;
}

function randomWord() {
  const { start, delta, live } = DATA.automaton, numbers = [];
  for (let state = start; numbers.length < Math.min(DATA.length, RANDOM_LENGTH); state = delta[state][numbers.at(-1)]) {
    const allowed = range(0, symbols).filter((symbol) => live[delta[state][symbol]]);
    if (!allowed.length) break;
    numbers.push(allowed[Math.floor(Math.random() * allowed.length)]);
  }
  return numbers;
}

function followAddress() {
  const found = /^#word=([\d.]*)&read=(\d+)$/.exec(location.hash), numbers = found?.[1].split(".").filter(Boolean).map(Number);
  const isWord = found && numbers.length <= DATA.length && numbers.every((n) => n < symbols);
  return isWord ? choose(numbers, +found[2]) : choose(randomWord());
}

byId("prefix").oninput = (event) => {
  try {
    const numbers = parse(event.target.value);
    choose(numbers, numbers.length, true);
  } catch (error) {
    refuse(error.message);
  }
};
for (const n of range(0, Math.min(symbols, MAX_BUTTONS))) {
  const button = byId("symbols").appendChild(make("button", { "aria-label": `Add ${DATA.alphabet[n]}` }, DATA.alphabet[n]));
  button.onclick = () => choose(word.toSpliced(position, 0, n), position + 1);
}
byId("prefix").classList.toggle("spaced", !isJoined);
byId("random").onclick = () => choose(randomWord());
byId("back").onclick = () => choose(word, position - 1);
byId("next").onclick = () => choose(word, position + 1);
byId("position").oninput = (event) => choose(word, +event.target.value);
byId("wrong").hidden = !DATA.differing;
const examples = [[byId("wrong"), DATA.differing], [byId("show-wrong"), DATA.differing], [byId("show-nearest"), DATA.nearest]];
for (const button of document.querySelectorAll("button.word")) examples.push([button, DATA.wrongWords[button.dataset.row].word]);
for (const [button, names] of examples) {
  button?.addEventListener("click", () => {
    choose(numbered(names));
    if (!byId("stepper").contains(button)) byId("stepper").scrollIntoView();
  });
}
addEventListener("hashchange", followAddress);
if (model) steps = run([], range(symbols, DATA.prompt.length));
followAddress();
