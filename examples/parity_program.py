"""A RASP program for parity: `cachestate verify examples/parity_program.py --expect zoo:parity`.

cachestate reads the names `program` and `alphabet` from the file.
"""

from tracr.rasp import rasp

alphabet = ["0", "1"]
ones = rasp.SelectorWidth(rasp.Select(rasp.tokens, rasp.tokens, lambda key, _: key == "1")).named("ones")
program = rasp.Map(lambda count: count % 2 == 0, ones)
