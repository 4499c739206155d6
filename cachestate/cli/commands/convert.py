"""Write the minimal complete automaton of a source; of a process, its belief machine."""

from argparse import ArgumentParser, Namespace
from functools import partial

from cachestate.automata.formats import WRITERS, writer_for
from cachestate.automata.machine import Automaton, Weighted
from cachestate.cli import flags, outputs, text
from cachestate.cli.exit_codes import DONE
from cachestate.pipeline.sources import DEFAULT_LENGTH, load_automaton, load_process
from cachestate.pipeline.statement import about_machine, counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        metavar="FILE",
        help=f"{', '.join(WRITERS)}; may be repeated (default: print a table)",
    )
    flags.add_layout(parser)
    parser.add_argument("--alphabet", type=flags.name_list, metavar="LIST", help="for a regular expression")
    parser.add_argument("--max-length", type=int, default=DEFAULT_LENGTH, metavar="N", help="for a RASP program")
    parser.add_argument("--weighted", action="store_true", help="write a process as a weighted automaton")


def run(arguments: Namespace) -> int:
    for path in arguments.out:
        writer_for(path, arguments.weighted)
    outputs.check_outputs(arguments, *arguments.out)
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
    if isinstance(machine, Weighted):
        return about_machine(machine)
    is_mealy = None in machine.labels and not machine.is_partial
    kind = "Mealy machine" if is_mealy else "DFA" if machine.is_dfa else "Moore machine"
    kind = "probabilistic automaton" if machine.emissions else kind
    symbols = ", ".join(map(repr, machine.alphabet[:12])) + ", ..." * (len(machine.alphabet) > 12)
    return f"a {kind} with {counted(machine.states, 'state')}, on {symbols}"
