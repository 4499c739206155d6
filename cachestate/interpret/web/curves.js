// Draws the plots against word length: agreement with the automaton, the replacement of caches, and resample ablation.

const isSampled = (one) => one.samples !== null;
const shares = (rows) => rows.map((one) => [one.length, one.share]);
const sampled = DATA.agreement.filter(isSampled), counted = DATA.agreement.filter((one) => !isSampled(one) && one.length > DATA.exact);
byId("agreement").append(chart(`Do the model and the ${DATA.expected ? "expected " : ""}automaton give the same label?`, [
  { name: "95% interval", kind: "bars", colour: COLOURS[1], points: sampled.map((one) => [one.length, one.low, one.high]) },
  { name: "every word", kind: "dots", colour: COLOURS[0], points: [...range(0, DATA.exact + 1).map((n) => [n, 1]), ...shares(counted)] },
  { name: "sampled words", kind: "dots", colour: COLOURS[1], points: shares(sampled) },
], {
  x: "word length", y: "share that agrees", isWhole: true, frame: [[0, 0.95], [1, 1]],
  sentence: "Blue lengths were settled for every word." + (sampled.length ? " Orange ones were only sampled: a share of 1 there means that no sampled word differed, and not that none does." : ""),
}));

const column = (key) => DATA.replacement.map((one) => [one.length, one[key]]);
byId("replacement")?.append(chart("With the shortest word's cache, does the label stay?", [
  { name: "95% interval", kind: "bars", colour: COLOURS[0], points: DATA.replacement.map((one) => [one.length, one.low, one.high]) },
  { name: "the label stays", kind: "dots", size: 3.5, colour: COLOURS[0], points: column("share") },
  { name: "right with its own cache", colour: COLOURS[1], points: column("right_with_own") },
  { name: "right with the shortest word's", kind: "dashed", colour: COLOURS[2], points: column("right_with_shortest") },
], {
  x: "length of the prefix", y: "share of continuations", isWhole: true, frame: [[0, 0.95], [1, 1]],
  sentence: "A continuation has up to four symbols. It is right if the model then gives the automaton's label.",
}));

const byLength = (values) => values.map((value, n) => [n + 1, value]).filter(([, value]) => value !== null);
byId("replaced")?.append(chart("With every head replaced, are the labels kept?", [
  { name: "by its formula", colour: COLOURS[0], points: byLength(DATA.replaced.by_length) },
  { name: "by position and last symbol alone", kind: "dashed", colour: COLOURS[1], points: byLength(DATA.replaced.by_length_without) },
], {
  x: "word length", y: "share of labels kept", isWhole: true, frame: [[1, 0], [1, 1]],
  sentence: "The gap between the lines is what the formulas account for. What is missing from 1 is what they leave out.",
}));
