// Evaluates the terms of head_formulas/terms.py. A term refers to a subterm by its index in DATA.terms.
// Each step gets the term's own previous value, and all terms' values at the previous and the current position.

const STEPS = {
  Symbol: (term, own, before, now, symbol) => symbol,
  Position: (term, own) => own + 1,
  Earlier: (term, own, before) => before[term.of],
  Is: (term, own, before, now) => +term.values.includes(now[term.of]),
  Both: (term, own, before, now) => now[term.one] & now[term.other],
  Count: (term, own, before, now) => own + now[term.mark],
  Since: (term, own, before, now) => (before[term.reset] ? 0 : own) + (term.mark === null ? 1 : now[term.mark]),
  Last: (term, own, before, now) => (now[term.mark] ? now[term.of] : own),
  At: (term, own, before, now) => (now[term.clock] === term.place ? now[term.of] : own),
  Sum: (term, own, before, now) => now[term.one] + term.sign * now[term.other],
  Modulo: (term, own, before, now) => ((now[term.of] % term.modulus) + term.modulus) % term.modulus,
  Number: (term, own, before, now) => term.numbers.at(now[term.of]),
  Node: (term, own, before, now, symbol) => term.levels.target[own]?.[symbol],
  Tabled: (term, own, before, now, symbol) => DATA.terms[term.node].levels.letter[before[term.node]]?.[symbol],
};

// Returns each term's value after the word, as text. A tabled term has no value past the length of its table.
function termValues(word) {
  let before = DATA.terms.map((term) => term.start);
  for (const symbol of word) {
    const now = [];
    DATA.terms.forEach((term, n) => now.push(STEPS[term.kind](term, before[n], before, now, symbol)));
    before = now;
  }
  return DATA.terms.map(({ start, names }, n) => {
    if (before[n] === undefined) return "-";
    return before[n] === start && start < 0 ? "none" : String(names?.[before[n]] ?? before[n]);
  });
}
