// Draws the three scatter plots of belief states in beliefs.html.

// Mixed with this much of the text's colour, any dot has a contrast of 3 to 1 with the page, in either theme.
const visible = (colour) => `color-mix(in srgb, ${colour} 58%, var(--ink))`;

function showBeliefs({ corners, colours, machine, model, twin }) {
  const places = new Set(machine.map((point) => point.map((value) => value.toFixed(2)).join()));
  const size = places.size > 200 ? 0.7 : 2.2;  // small dots for a fractal, large ones for a few distinct beliefs
  const outline = corners ? [{ points: [...corners, corners[0]], colour: "var(--faint)", width: 1 }] : [];
  const names = corners ? [{ kind: "names", points: corners.map((corner, n) => [...corner, `s${n}`]) }] : [];
  const axes = corners
    ? { x: "P(s1) + P(s2) / 2", y: "0.87 P(s2)" }
    : { x: "first principal component", y: "second principal component" };
  const plot = (title, points, sentence) => {
    const byColour = Map.groupBy(points, (_, n) => colours[n]);
    const dots = [...byColour].map(([colour, own]) => ({ kind: "dots", colour: visible(colour), size, points: own }));
    const key = corners ? "Red, green and blue are the machine's belief in s0, s1 and s2." : "Red, green and blue are the machine's first three components.";
    return chart(title, [...outline, ...dots, ...names], { ...axes, frame: corners ?? machine, isFramed: true, isSquare: true, sentence: `${sentence} ${key}` });
  };
  byId("beliefs").append(
    plot("The machine's beliefs", machine, "What there is to be found."),
    plot("Read from the model", model, "A linear map of all layers. The same shape means that the model holds the belief."),
    plot("Read from the untrained twin", twin, "The same for random weights."),
  );
}

if (DATA.beliefs) showBeliefs(DATA.beliefs);
