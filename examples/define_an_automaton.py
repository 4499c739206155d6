"""Define an automaton in Python, turn it into weights, and get it back from the weights alone."""

import cachestate as cs

multiples_of_three = cs.Automaton.from_function(
    alphabet="01",
    start=0,
    step=lambda remainder, digit: (2 * remainder + int(digit)) % 3,
    label=lambda remainder: remainder == 0,
)
model = cs.compile(multiples_of_three, max_length=32)
model.save("three.pt")

result = cs.extract(cs.load_model("three.pt"))
print(model, result, sep="\n")
print("isomorphic:", result.automaton.isomorphic(multiples_of_three))
result.automaton.save("three.dot")
