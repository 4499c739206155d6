"""Compile a RASP program through Tracr, and check what the weights compute on all 2^64 words."""

from tracr.rasp import rasp

import cachestate as cs

one_back = rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == query - 1)
before = rasp.Aggregate(one_back, rasp.tokens, default="-")
repeats = rasp.SequenceMap(lambda old, new: old == new, before, rasp.tokens)

verification = cs.verify(repeats, alphabet="ab", max_length=64)
print(verification.status, verification.result)
for word in "abba", "abb":
    print(word, verification.result.automaton.label(word))
