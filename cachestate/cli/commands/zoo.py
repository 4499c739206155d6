"""List the built-in automata, processes and worlds."""

from argparse import ArgumentParser, Namespace

from cachestate.automata.processes.zoo import PROCESSES
from cachestate.automata.worlds.games import GAMES
from cachestate.automata.zoo import FAMILIES, usage, zoo_automaton
from cachestate.cli import text
from cachestate.cli.exit_codes import DONE


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing, since `cachestate zoo` takes no arguments."""


def run(arguments: Namespace) -> int:
    """Print a table of the built-in automata, processes and worlds, and return the exit code.

    A process is a hidden Markov model, and a world is a board game whose symbols are its moves. A family is a function
    that builds an automaton, perhaps from parameters. Its row gives the size for the default parameters, and its
    `usage`, such as `dyck[:depth=2]`. The column "source" is the name by which other commands take an entry.
    """
    rows = [["source", "states", "symbols", "what it is"]]
    for name, family in FAMILIES.items():
        machine, parameters = zoo_automaton(name), f"; {usage(name)}" * (usage(name) != name)
        rows.append([f"zoo:{name}", str(machine.states), str(len(machine.alphabet)), f"{family.__doc__}{parameters}"])
    for name, process in PROCESSES.items():
        hmm = process()
        rows.append([f"zoo:{name}", f"{hmm.states} hidden", str(len(hmm.alphabet)), f"a process: {process.__doc__}"])
    for name, game in GAMES.items():
        symbols = len(game().bits)  # `bits` maps each move to its bit in a mask of legal moves
        rows.append([f"zoo:{name}", game.STATES, str(symbols), f"a world: {game.__doc__}"])
    print(text.columns(rows))
    print("\nA process is a hidden Markov model, which starts from its stationary distribution.")
    print("A world is a game whose symbols are its moves, and whose rules say which of them are legal.")
    return DONE
