"""What `help()` shows of the public names, and that errors name Python's arguments."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest
from makers import untrained

import cachestate as cs
from cachestate.tasks.options import Options

FUNCTIONS = [name for name in cs.__all__ if inspect.isfunction(getattr(cs, name))]
ROOT = Path(__file__).parent.parent


@pytest.mark.filterwarnings("ignore::cachestate.Notice")
@pytest.mark.parametrize("name", [*FUNCTIONS, "Automaton", "Transformer", "Weighted", "World"])
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(cs, name)), {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_is_shown_and_described(name):
    function = getattr(cs, name)
    parameters, text = inspect.signature(function).parameters, inspect.getdoc(function)
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    assert re.findall(r"(?m)^    (\w+): ", text.partition("Args:")[2].partition("Returns:")[0]) == list(parameters)


def test_the_defaults_that_are_shown_are_the_real_ones():
    parameters = inspect.signature(cs.extract).parameters
    assert {name: parameters[name].default for name in vars(Options())} == vars(Options())


@pytest.mark.parametrize(
    ("options", "argument", "flags", "flag"),
    [
        ({"max_length": 99}, "`max_length=99`", ["--max-length", 99], "--max-length 99"),
        ({"accept": "0"}, '`labels="support"`', ["--accept", "0"], "--labels support"),
        ({"vocab": ["a"]}, "`vocab=`", ["--vocab", "a"], "--vocab names"),
    ],
)
def test_an_error_names_the_argument_in_python_and_the_flag_on_the_command_line(
    refused, options, argument, flags, flag
):
    untrained(0).save("m.pt")
    with pytest.raises(cs.Error) as raised:
        cs.extract("m.pt", **options)
    assert argument in str(raised.value) and flag in refused("extract", "m.pt", *flags)


def test_no_message_of_the_library_names_a_flag():
    folders = [ROOT / name for name in ("automata", "cachestate", "compiler", "extract")]
    named = [
        (path.name, node.value)
        for path in (path for folder in folders for path in folder.rglob("*.py") if "cli" not in path.parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and re.search(r"(?<!`convert )(?<![\w-])--[a-z]{2}", str(node.value))
    ]
    assert not named
