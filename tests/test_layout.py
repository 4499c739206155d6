"""Who may import whom, and that packages keep to each other's public names."""

import ast
import os
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parent.parent
TOP = "top-level files"
# Each may import itself and those before it.
ORDER = ["util", "automata", "models", "tasks", "backends", "extractor", "proof", "verification", "finetuning"]
ORDER += ["interpret", "pipeline", TOP, "cli"]
MAY_IMPORT = {name: set(ORDER[: place + 1]) for place, name in enumerate(ORDER)}
MAY_IMPORT["proof"].remove("extractor")
MAY_IMPORT["compiler"] = {"util", "automata", "models", "compiler"}
for name in "pipeline", TOP, "cli":
    MAY_IMPORT[name].add("compiler")


def sources():
    """Each module's name and syntax tree."""
    folders = os.walk(ROOT / "cachestate", followlinks=True)  # three of the packages are links
    files = [Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py")]
    paths = {path.relative_to(ROOT).with_suffix(""): path for path in files}
    return {".".join(name.parts).removesuffix(".__init__"): ast.parse(path.read_text()) for name, path in paths.items()}


MODULES = sources()


def imports(tree):
    """Wherever they stand: inside a function, for type checking only, or as a string for `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            full = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in full)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.startswith("cachestate."):
            yield node.value


GRAPH = nx.DiGraph((name, other) for name, tree in MODULES.items() for other in imports(tree) if other in MODULES)


def package(module):
    name = [*module.split("."), ""][1]
    if name == "__main__":  # which only starts the command line
        return "cli"
    return name if name and (ROOT / "cachestate" / name).is_dir() else TOP


def test_every_package_has_its_place():
    assert set(map(package, MODULES)) == set(MAY_IMPORT)


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_each_package_imports_only_those_before_it(name):
    for module in [own for own in MODULES if package(own) == name]:
        for other in imports(MODULES[module]):
            top = other.partition(".")[0]
            assert top != "cachestate" or package(other) in MAY_IMPORT[name], (module, other)
            assert top not in ("tracr", "jax") or name == "compiler", (module, other)


def test_automata_need_no_torch():
    own = [module for module in GRAPH if package(module) == "automata"]
    reached = {other for start in own for other in nx.descendants(GRAPH, start)}
    for module in {*own, *reached}:
        assert not any(other.startswith("torch") for other in imports(MODULES[module])), module


def test_no_files_import_one_another_in_a_circle():
    assert len(GRAPH) > 100 and not list(nx.simple_cycles(GRAPH))


def test_the_checker_imports_no_prover():
    reached = nx.descendants(GRAPH, "cachestate.proof.checker")
    assert "cachestate.proof.bounds" in reached and not any("prover" in module for module in reached)


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def private_uses(modules):
    """Private names that a module imports, or that it takes from an object and that its own package never defines."""
    defined = {}
    for module, tree in modules.items():
        own = defined.setdefault(package(module), set())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                own.add(node.target.id)
            elif (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                own.add(node.attr)
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cachestate"):
                yield from ((module, alias.name) for alias in node.names if is_private(alias.name))
            elif (
                isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in defined[package(module)]
            ):
                yield module, node.attr


def test_no_private_member_is_used_across_packages():
    assert not list(private_uses(MODULES))
    prying = {"cachestate.interpret.prying": ast.parse("model._network")}
    assert list(private_uses(MODULES | prying)) == [("cachestate.interpret.prying", "_network")]
