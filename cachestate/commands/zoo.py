"""List the built-in automata."""

from argparse import ArgumentParser, Namespace

from cachestate.automata.zoo import FAMILIES, usage, zoo_automaton
from cachestate.commands import DONE, text


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(arguments: Namespace) -> int:
    rows = [["source", "states", "symbols", "what it is"]]
    for name, family in FAMILIES.items():
        machine, parameters = zoo_automaton(name), f"; {usage(name)}" * (usage(name) != name)
        rows.append([f"zoo:{name}", str(machine.states), str(len(machine.alphabet)), f"{family.__doc__}{parameters}"])
    print(text.columns(rows))
    return DONE
