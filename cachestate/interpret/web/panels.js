// Draws the stepper's panels for one position: the model's outputs, attention, formula values and PCA plots.

const MAX_OUTPUTS = 10;
const row = (tag, ...cells) => make("tr", {}, ...cells.map((cell) => (cell instanceof Element ? cell : make(tag, {}, cell))));
const bar = (share, text, colour, more) => make("td", { class: "bar", style: `--p:${100 * share}%;--c:${colour}`, ...more }, text);
const chanceCell = (chance, colour) => (chance === undefined ? "-" : bar(chance, chance.toFixed(3), colour, { "data-p": chance }));

function showOutputs(logits, typical) {
  const { kind, outputs, threshold } = DATA.readout, chances = softmax(logits);
  const shown = range(0, logits.length).sort((a, b) => logits[b] - logits[a]).slice(0, MAX_OUTPUTS).sort((a, b) => a - b);
  const widest = Math.max(...shown.map((n) => Math.abs(logits[n])));
  const logitCell = (n) => bar(Math.abs(logits[n]) / widest, logits[n].toFixed(2), COLOURS[+(logits[n] <= 0)], { "data-logit": logits[n] });
  let columns = { Probability: (n) => chanceCell(chances[n], COLOURS[0]), "The model's mean in this state": (n) => chanceCell(typical?.[n], COLOURS[7]) };
  if (kind === "Number") columns = { Value: logitCell };
  if (kind === "Support") {
    const isMember = members(logits);
    columns = threshold === null ? { Logit: logitCell } : { Probability: columns.Probability };
    columns[`Above ${threshold ?? 0}, so in the label`] = (n) => (isMember[n] ? "yes" : "no");
  }
  const rows = shown.map((n) => row("td", outputs[n], ...Object.values(columns).map((cell) => cell(n))));
  byId("distribution").replaceChildren(make("table", {}, row("th", "Output", ...Object.keys(columns)), ...rows));
}

function showAttention(blocks, symbols) {
  const head = (weights, name) => {
    const most = Math.max(...weights);
    const cells = weights.map((weight) => make("td", { title: weight.toFixed(3), "aria-label": weight.toFixed(2), style: `--share:${weight / most}` }));
    return row("td", make("th", {}, `${name} `, make("small", {}, most.toFixed(2))), ...cells);
  };
  const rows = blocks.flatMap((heads, b) => heads.map((weights, h) => head(weights, `${b}.${h}`)).filter((_, h) => !DATA.idle.includes(`${b}.${h}`)));
  const places = symbols.map((symbol, n) => make("th", {}, make("small", {}, n + 1), symbol));
  byId("attention").replaceChildren(make("table", { class: "heat" }, row("th", "Head", ...DATA.prompt, ...places), ...rows));
  byId("attention").scrollLeft = byId("attention").scrollWidth;
}

function showSummaries(prefix) {
  const values = termValues(prefix);
  const deciding = DATA.stateTerms.flatMap(({ text, term }, n) => [n ? "; " : "Here ", `${text} is `, make("b", {}, values[term])]);
  byId("deciding").replaceChildren(...deciding, deciding.length ? "." : "");
  const rows = DATA.summaries.map(({ heads, text, term }) => row("td", heads.join(", "), make("td", {}, make("b", {}, values[term])), text));
  byId("values").replaceChildren(make("table", {}, row("th", "Read by", "Value", "Of"), ...rows));
}

function scatter(title, cloud, view, step, sentence) {
  const series = cloud.states.map((state, n) => ({
    name: `s${state}`, kind: "dots", colour: COLOURS[n % COLOURS.length], points: view.points.filter((_, i) => cloud.colour[i] === state),
  }));
  const place = (axis) => axis.reduce((sum, weight, i) => sum + weight * (step.residual[i] - view.mean[i]), 0);
  const own = { name: "your word", kind: "ring", colour: "var(--ink)", points: step ? [view.axes.map(place)] : [] };
  return chart(title, [...series, own], { x: "first principal component", y: "second principal component", sentence });
}

function showClouds(cloud, now, later) {
  const dots = "Each dot is the last block's vector after a sampled prefix. Where the colours mix, these two directions do not show the state.";
  const after = `The same prefixes after one more ${DATA.alphabet[cloud.symbol]}, in the colours that they had. If they part only here, the state was in the cache.`;
  byId("now").replaceChildren(scatter("Does the vector show the state now?", cloud, cloud.now, now, dots));
  byId("later").replaceChildren(scatter("Does it one symbol later?", cloud, cloud.later, later, after));
}
