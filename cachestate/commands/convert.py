"""Write the minimal complete automaton of a source; of a process, its belief machine."""

from argparse import ArgumentParser, Namespace

from cachestate.automata.formats import WRITERS, writer_for
from cachestate.commands import DONE, flags, text
from cachestate.sources import DEFAULT_LENGTH, load_automaton, load_process
from cachestate.statement import about_machine, counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    parser.add_argument("--out", metavar="FILE", help=f"{', '.join(WRITERS)} (default: print a table)")
    flags.add_layout(parser)
    parser.add_argument("--alphabet", type=flags.name_list, metavar="LIST", help="for a regular expression")
    parser.add_argument("--max-length", type=int, default=DEFAULT_LENGTH, metavar="N", help="for a RASP program")
    parser.add_argument("--weighted", action="store_true", help="write a process as a weighted automaton")


def run(arguments: Namespace) -> int:
    if arguments.out:
        writer_for(arguments.out, arguments.weighted)
    if arguments.weighted:
        return _as_weighted(arguments)
    automaton = load_automaton(arguments.source, alphabet=arguments.alphabet, max_length=arguments.max_length).minimal()
    if arguments.out:
        automaton.save(arguments.out, layout=arguments.layout)
        kind = "Mealy machine" if None in automaton.labels else "DFA" if automaton.is_dfa else "Moore machine"
        kind = "probabilistic automaton" if automaton.emissions else kind
        symbols = ", ".join(map(repr, automaton.alphabet[:12])) + ", ..." * (len(automaton.alphabet) > 12)
        print(f"wrote {arguments.out}: a {kind} with {counted(automaton.states, 'state')}, on {symbols}")
    else:
        print(text.transitions(automaton))
    return DONE


def _as_weighted(arguments: Namespace) -> int:
    process = load_process(arguments.source)
    if arguments.out:
        process.save(arguments.out, layout=arguments.layout)
    print(f"wrote {arguments.out}: {about_machine(process)}" if arguments.out else text.matrices(process))
    return DONE
