// Turns logits into a label, as tasks/readout.py does.

const NEAR_FRACTION = 5e-4;

// Returns, for each output, whether it is in the set that the label names.
function members(logits) {
  const { threshold } = DATA.readout;
  return threshold === null ? [...logits].map((logit) => logit > 0) : [...softmax(logits)].map((chance) => chance > threshold);
}

const highest = (values) => values.reduce((best, value, n) => (value > values[best] ? n : best), 0);

const LABELS = {
  Argmax: (logits, { outputs }) => outputs[highest(logits)],
  Number: (logits) => String(+logits[0].toFixed(4)),
  Support(logits, { outputs, accept }) {
    const isMember = members(logits), names = outputs.filter((_, n) => isMember[n]);
    if (accept !== null) return names.includes(accept) ? "accept" : "reject";
    const label = names.map((name) => name.replace(/[\\,]/g, "\\$&")).join(",");
    return label === "dead" ? "\\dead" : label;
  },
  Distribution(logits, { centres, tolerance }) {
    const chances = softmax(logits);
    const gaps = centres.map((centre) => centre.reduce((sum, chance, n) => sum + Math.abs(chance - chances[n]) / 2, 0));
    const nearest = highest([...gaps, tolerance].map((gap) => -gap));
    return nearest < gaps.length ? `d${nearest}` : "other";
  },
};

const labelOf = (logits) => LABELS[DATA.readout.kind](logits, DATA.readout);
const without = (label, outputs) =>
  (outputs.length ? (label.match(/(?:\\.|[^,\\])+/gs) ?? []).filter((name) => !outputs.includes(name)).join(",") : label);
const isSameLabel = (one, other) => one === other || (DATA.readout?.kind === "Number" && Math.abs(one - other) < NEAR_FRACTION);
