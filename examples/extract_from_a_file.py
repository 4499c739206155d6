"""Extract the automaton of a model file: `python examples/extract_from_a_file.py [MODEL]`."""

import sys

import cachestate as cs

if len(sys.argv) > 1:
    path = sys.argv[1]
else:
    cs.compile("zoo:ring", max_length=24).save(path := "ring.pt")

result = cs.extract(cs.load_model(path))
print(result)
for state, word in enumerate(result.access_words):
    print(f"state {state} is labelled {result.automaton.labels[state]} and first reached by {word}")
if result.states > 1:
    print("the last two states part on", result.distinguish(result.states - 2, result.states - 1))
