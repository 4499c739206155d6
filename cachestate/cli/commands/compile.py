"""Compile an automaton or a RASP program into transformer weights."""

from argparse import ArgumentParser, Namespace

from cachestate.automata.monoid import describe_monoid
from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE
from cachestate.pipeline.sources import DEFAULT_LENGTH, load_labelled
from cachestate.pipeline.statement import counted


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate compile`."""
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    parser.add_argument("--out", required=True, metavar="FILE", help="the model file to write")
    parser.add_argument(
        "--max-length",
        type=int,
        default=DEFAULT_LENGTH,
        metavar="N",
        help="the most symbols in a word that the model takes (default: 32)",
    )
    parser.add_argument(
        "--alphabet", type=flags.name_list, metavar="LIST", help="the symbols, if SOURCE is a regular expression"
    )
    flags.add_strategy(parser)


def run(arguments: Namespace) -> int:
    """Compile the source, write the model file, print the strategy and the model's size, and return the exit code.

    RASP is a programming language for transformers, and Tracr compiles it into weights. A *strategy* is a way to write
    an automaton as a RASP program. Which ones apply depends on the automaton's transition monoid. Unless the user names
    one, the cheapest is chosen, by the size and the depth of its model.
    """
    outputs.check_outputs(arguments, arguments.out)  # fails early if the file cannot be written
    source = load_labelled(arguments.source, arguments.alphabet)  # an automaton or a RASP program
    # Imported late, since they load torch and Tracr.
    from cachestate.compiler.strategies import DESCRIPTIONS
    from cachestate.pipeline.compilation import build_checked, make_plan

    plan = make_plan(source, arguments.max_length, arguments.strategy)
    # The weights are verified against `plan.truth`, the automaton that they should compute. `arguments.schedule` is
    # set by the caller rather than by a flag, and gives the budgets of that verification.
    build_checked(plan, progress=True, schedule=arguments.schedule).save(arguments.out)
    if plan.strategy:  # a RASP program needs none
        chosen = "the cheapest" if plan.rejected_strategies else "as asked"
        print(f"strategy: {plan.strategy} ({chosen}): {DESCRIPTIONS[plan.strategy]}")
        print(f"why it applies: {describe_monoid(plan.truth)}")
        for note in plan.rejected_strategies:
            name, _, outcome = note.partition(": ")
            print(f"  not chosen: {name} ({DESCRIPTIONS[name]}): {outcome}")
    layout = plan.layout  # the model's shape, with one entry of `stages` for each transformer block
    size = f"{counted(len(layout.stages), 'block')}, width {layout.width}, {layout.size:,} weights"
    print(f"wrote {arguments.out}: {size}, for words of up to {counted(layout.length, 'symbol')}")
    return DONE
