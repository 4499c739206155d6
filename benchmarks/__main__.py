"""`./run python benchmarks [NAME...]` prints each benchmark as a Markdown table."""

import argparse
import os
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

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
parser.add_argument("--published", metavar="FOLDER", help="a folder with clones of published models' repositories")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
if arguments.published:
    os.environ[import_module("harness").PUBLISHED_VARIABLE] = arguments.published
    if not import_module("checkpoints").published():
        parser.error(f"{arguments.published} holds none of the checkpoints that docs/benchmarks.md lists")
warnings.simplefilter("ignore")
for name in arguments.names or NAMES:
    print(f"\n## {name}\n", flush=True)
    import_module(f"bench_{name}").main()
