"""In-context identification of a linear system: `train` trains the model, and `analyse` compares it with Bayes."""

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
    """Analyse the saved model, print the main figures, and write the HTML page and the optional JSON report."""
    model = cs.load_model(arguments.weights)
    network = Network.from_weights(config_of(model), model.weights, torch.float32)
    with evaluating(), torch.enable_grad():
        results = analyse(network, arguments.episodes)
    rows = [
        ("excess risk over Bayes's, mean of the steps' ratios", interval_text(results["mean_ratio"])),
        ("excess risk over Bayes's, all steps together", interval_text(results["ratio_of_totals"])),
        *(
            (f"excess risk over Bayes's at step {n}", interval_text(results["ratio_by_step"][n]))
            for n in (0, 4, 12, STEPS - 1)
        ),
        *(
            (
                f"Jacobian's mean distance from Bayes at step {n}",
                f"{results['distances']['model_to_bayes']['mean'][n]:.2f}",
            )
            for n in (0, 1, 4, 12, STEPS - 1)
        ),
        *((f"share moved by the {swap['swapped']}", interval_text(swap)) for swap in results["swaps"]),
    ]
    print(model, *(f"{name}: {value}" for name, value in rows), sep="\n")
    data = {"model": packed_network(network, network.tokens), "prior": PRIOR.tolist(), "noise": NOISE, "steps": STEPS}
    page = render("page.html", data | results, HERE, episodes=arguments.episodes, rows=rows, context=CONTEXT)
    write_atomically(arguments.out, page)
    if arguments.report:
        write_atomically(arguments.report, json.dumps(results, indent=1))


def write_weights(arguments: argparse.Namespace) -> None:
    """Train the model, resuming an interrupted run if there is one, and save it."""
    checkpoint = Path(f"{arguments.out}.resume")
    train(arguments.steps, arguments.blocks, arguments.width, checkpoint).save(arguments.out)
    checkpoint.unlink(missing_ok=True)


def main() -> None:
    """Parse the command line, and run the subcommand."""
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
