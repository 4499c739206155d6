"""Convert an automaton to another format, minimised. A process becomes the automaton of its belief states."""

from argparse import ArgumentParser, Namespace
from functools import partial

from cachestate.automata.formats import WRITERS, writer_for
from cachestate.automata.machine import Automaton, Weighted
from cachestate.cli import flags, outputs, text
from cachestate.cli.exit_codes import DONE
from cachestate.pipeline.sources import DEFAULT_LENGTH, load_automaton, load_process
from cachestate.pipeline.statement import about_machine, counted


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate convert`."""
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        metavar="FILE",
        help=f"write the machine as {', '.join(WRITERS)}; may be repeated (default: print a table)",
    )
    flags.add_layout(parser)  # `--layout`, how a picture arranges the states
    parser.add_argument(
        "--alphabet", type=flags.name_list, metavar="LIST", help="the symbols, if SOURCE is a regular expression"
    )
    parser.add_argument(
        "--max-length",
        type=int,
        default=DEFAULT_LENGTH,
        metavar="N",
        help="the most symbols in a word, if SOURCE is a RASP program (default: 32)",
    )
    parser.add_argument("--weighted", action="store_true", help="write a process as a weighted automaton")


def run(arguments: Namespace) -> int:
    """Write or print the source's machine, and return the exit code.

    The *source* is the automaton, regular expression, RASP program or *process* (hidden Markov model) that SOURCE
    names. A process gives its *belief machine*, the automaton whose states are the posterior distributions over the
    hidden states after each word. With `--weighted`, a process gives a weighted automaton instead.
    """
    for path in arguments.out:
        writer_for(path, arguments.weighted)  # raises if the path's format cannot hold this kind of machine
    outputs.check_outputs(arguments, *arguments.out)  # raises if a path is not writable, is repeated, or is an input
    machine: Automaton | Weighted
    if arguments.weighted:
        machine = load_process(arguments.source)
    else:
        machine = load_automaton(
            arguments.source, alphabet=arguments.alphabet, max_length=arguments.max_length
        ).minimal()
    outputs.write_each([(path, partial(machine.save, layout=arguments.layout)) for path in arguments.out])
    if arguments.out:
        print(f"wrote {', '.join(arguments.out)}: {_described(machine)}")
    else:
        print(text.matrices(machine) if isinstance(machine, Weighted) else text.transitions(machine))
    return DONE


def _described(machine: Automaton | Weighted) -> str:
    """Return a phrase with the machine's kind, size and alphabet."""
    if isinstance(machine, Weighted):
        return about_machine(machine)
    # `labels` are the states' outputs, and `emissions` are next-symbol probabilities. A Mealy machine is stored as a
    # Moore machine whose start state has no label. If a transition enters an unlabelled state, it `is_partial` instead.
    is_mealy = None in machine.labels and not machine.is_partial
    kind = "Mealy machine" if is_mealy else "DFA" if machine.is_dfa else "Moore machine"
    kind = "probabilistic automaton" if machine.emissions else kind
    symbols = ", ".join(map(repr, machine.alphabet[:12])) + ", ..." * (len(machine.alphabet) > 12)
    return f"a {kind} with {counted(machine.states, 'state')}, on {symbols}"
