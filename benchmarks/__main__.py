"""`./run python benchmarks [NAME...]` prints each benchmark as a Markdown table."""

import sys
import warnings
from importlib import import_module

NAMES = (
    "cascade",
    "zoo",
    "automata",
    "peers",
    "scale",
    "tree",
    "agreement",
    "gpu",
    "cluster",
    "black_box",
    "trained",
    "search",
    "proofs",
    "soundness",
    "any_length",
    "repair",
    "differential",
    "world",
    "language_models",
    "probabilities",
    "explain",
    "controls",
    "budget",
    "caps",
    "sweep",
    "findings",
    "first_run",
)

warnings.simplefilter("ignore")
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"there is no benchmark {name}; choose from {', '.join(NAMES)}")
    print(f"\n## {name}\n", flush=True)
    import_module(f"bench_{name}").main()
