"""In-context system identification: `train` makes the weights, and `analyse` the figures and the page."""

import argparse
import json
import sys
from pathlib import Path

import torch
from analyses import CONTEXT, analyse
from episodes import NOISE, PRIOR, STEPS
from learner import train

import cachestate as cs
from cachestate.interpret.intervals import interval_text
from cachestate.interpret.page import packed_network, render
from cachestate.models.model import config_of
from cachestate.models.network import Network
from cachestate.util.files import check_writable, write_atomically
from cachestate.util.thread_pools import evaluating

HERE = Path(__file__).parent


def write_analyses(arguments: argparse.Namespace) -> None:
    model = cs.load_model(arguments.weights)
    network = Network.from_weights(config_of(model), model.weights, torch.float32)
    with evaluating(), torch.enable_grad():
        found = analyse(network, arguments.episodes)
    rows = [
        ("excess risk over Bayes's, mean of the steps' ratios", interval_text(found["mean_ratio"])),
        ("excess risk over Bayes's, all steps together", interval_text(found["ratio_of_totals"])),
        *(
            (f"excess risk over Bayes's at step {n}", interval_text(found["ratio_by_step"][n]))
            for n in (0, 4, 12, STEPS - 1)
        ),
        *(
            (
                f"Jacobian's mean distance from Bayes at step {n}",
                f"{found['distances']['model_to_bayes']['mean'][n]:.2f}",
            )
            for n in (0, 1, 4, 12, STEPS - 1)
        ),
        *((f"share moved by the {swap['swapped']}", interval_text(swap)) for swap in found["swaps"]),
    ]
    print(model, *(f"{name}: {value}" for name, value in rows), sep="\n")
    data = {"model": packed_network(network, network.tokens), "prior": PRIOR.tolist(), "noise": NOISE, "steps": STEPS}
    page = render("page.html", data | found, HERE, episodes=arguments.episodes, rows=rows, context=CONTEXT)
    write_atomically(arguments.out, page)
    if arguments.report:
        write_atomically(arguments.report, json.dumps(found, indent=1))


def write_weights(arguments: argparse.Namespace) -> None:
    checkpoint = Path(f"{arguments.out}.resume")
    train(arguments.steps, arguments.blocks, arguments.width, checkpoint).save(arguments.out)
    checkpoint.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    training, analysing = commands.add_parser("train"), commands.add_parser("analyse")
    training.add_argument("--out", default=HERE / "weights.pt")
    for flag, default in ("--steps", 5000), ("--blocks", 4), ("--width", 128):
        training.add_argument(flag, type=int, default=default)
    training.set_defaults(run=write_weights)
    analysing.add_argument("--weights", default=HERE / "weights.pt")
    analysing.add_argument("--episodes", type=int, default=4096)
    analysing.add_argument("--out", default="system_identification.html")
    analysing.add_argument("--report")
    analysing.set_defaults(run=write_analyses)
    arguments = parser.parse_args()
    try:
        check_writable(arguments.out)
        arguments.run(arguments)
    except cs.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
