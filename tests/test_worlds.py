"""Worlds: the built-in games against plain rules, the user's functions and their faults, and training."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from worlds import grid, half_line, language_model, legal_words, moves_after

import cachestate as cs
from cachestate.automata.set_labels import format_set, parse_set
from cachestate.automata.worlds import world as stepped
from cachestate.automata.worlds.games import GameRules
from cachestate.automata.worlds.rules import rules_of

DIRECTIONS = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]


def test_othello_has_the_known_numbers_of_games():
    rules, counts = rules_of(cs.load_world("zoo:othello")), []
    states = rules.start_states(1)
    for _ in range(8):
        rows, symbols = rules.allowed(states).nonzero()
        counts.append(len(states := rules.step(states[rows], symbols)))
    assert counts == [4, 12, 56, 244, 1396, 8200, 55092, 390216]
    assert len(legal_words(cs.load_world("zoo:othello"), 4)) == 244


class PlainOthello:
    def __init__(self):
        self.board, self.player = {(3, 3): "o", (4, 4): "o", (3, 4): "x", (4, 3): "x"}, "x"

    def flips(self, row, column):
        found = []
        for down, right in DIRECTIONS if (row, column) not in self.board else ():
            ray = [(row + down * n, column + right * n) for n in range(1, 9)]
            run = list(itertools.takewhile(lambda cell: self.board.get(cell, self.player) != self.player, ray))
            found += run if ray[len(run)] in self.board else []
        return found

    def moves(self):
        return {f"{'abcdefgh'[c]}{r + 1}": (r, c) for r in range(8) for c in range(8) if self.flips(r, c)}

    def play(self, move):
        cell = self.moves()[move]
        self.board |= dict.fromkeys([cell, *self.flips(*cell)], self.player)
        for _ in range(2):
            self.player = "xo"[self.player == "x"]
            if self.moves():
                break


class PlainRows:
    """Tic-tac-toe, or with gravity Connect-4."""

    def __init__(self, rows, columns, needed, falls):
        self.board, self.rows, self.columns, self.needed, self.falls = {}, rows, columns, needed, falls

    def moves(self):
        for ((row, column), mark), (down, right) in itertools.product(self.board.items(), DIRECTIONS):
            if all(self.board.get((row + down * n, column + right * n)) == mark for n in range(self.needed)):
                return {}
        empty = [cell for cell in itertools.product(range(self.rows), range(self.columns)) if cell not in self.board]
        return {str(column if self.falls else row * self.columns + column): (row, column) for row, column in empty}

    def play(self, move):
        self.board[self.moves()[move]] = "xo"[len(self.board) % 2]


@pytest.mark.parametrize(
    ("name", "plain", "size"),
    [
        ("othello", PlainOthello, (8, 8)),
        ("connect4", lambda: PlainRows(6, 7, 4, True), (6, 7)),
        ("tictactoe", lambda: PlainRows(3, 3, 3, False), (3, 3)),
    ],
)
def test_random_games_follow_plain_rules_one_at_a_time_and_in_batches(name, plain, size):
    world, rng, passes = cs.load_world(f"zoo:{name}"), random.Random(0), 0
    rules = GameRules(world.game, world.alphabet)
    for _ in range(12 if name == "othello" else 60):
        game, state, batch = plain(), world.start, rules.start_states(2)
        while True:
            assert (
                set(world.legal_moves(state))
                == set(game.moves())
                == set(np.array(world.alphabet)[rules.allowed(batch)[0]])
            )
            board = "/".join("".join(game.board.get((r, c), ".") for c in range(size[1])) for r in range(size[0]))
            assert str(state).startswith(board) and rules.names(batch)[0] == str(state)
            if not game.moves():
                break
            game.play(move := rng.choice(sorted(game.moves())))
            before, state = str(state), world.step(state, move)
            batch = rules.step(batch, np.array([world.alphabet.index(move), rng.randrange(len(world.alphabet))]))
            passes += before[-11:] == str(state)[-11:]
    assert bool(passes) == (name == "othello")


def test_a_small_world_is_an_automaton_with_its_names_and_a_large_one_is_refused():
    game, square = cs.load_automaton("zoo:tictactoe"), cs.load_automaton(grid(label=lambda cell: cell == (1, 1)))
    assert game.states == 5478 + 1 and game.label("40") == "1,2,3,5,6,7,8" and game.label("44") == "dead"
    assert square.names[square.state_of("NE")] == "(0, 2)" and square.label("NS") == "accept"
    for large in "zoo:connect4", half_line():
        with pytest.raises(cs.LimitError, match="at most 20,000 states"):
            cs.load_automaton(large)


def test_a_world_is_expanded_in_bounded_memory():
    rules = stepped.SteppedRules(cs.World("ab", 0, lambda number, move: 2 * number + 1 + (move == "b")), "ab")
    rules.trace(np.random.default_rng(0).integers(2, size=(2500, 50)))
    assert rules.expanded > stepped.MAX_CACHED_MOVES / 3 + 10_000 > len(rules._moves) + 9_000


@pytest.mark.parametrize("members", [[], ["a"], ["a,b", "c"], ["\\", ","], ["dead"], ["dead", "x"], [","]])
def test_a_set_of_names_is_read_back(members):
    assert parse_set(format_set(members)) == set(members) and format_set(members) != "dead"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("1 // (3 - n) and n + 1 or n + 1", 'raises ZeroDivisionError (...) in the state 3 on the symbol "u"'),
        ("[n] if (n, move) == (2, 'd') else n + 1", 'unhashable list in the state 2 on the symbol "d"'),
        ("next(counter) if (n, move) == (1, 'd') else n + 1", 'not deterministic: in the state 1 on the symbol "d"'),
        ("next(counter) if n > 200 else n + 1", "not deterministic: in the state 201 on the symbol"),
    ],
)  # fmt: skip
def test_a_faulty_step_is_named_with_its_state_and_symbol(refused, step, message):
    cs.train(half_line(), steps=0, max_length=4).save("m.pt")
    Path("w.py").write_text(
        "import itertools, cachestate as cs\ncounter = itertools.count(10**6)\n"
        f"world = cs.World('ud', 0, lambda n, move: {step})\n"
    )
    assert message.split("(")[0] in (line := refused("evaluate", "m.pt", "--expect", "w.py"))
    assert message.split(")")[-1] in line


def test_other_faults_of_a_world_get_one_line(refused):
    cs.train(half_line(), steps=0, max_length=4).save("m.pt")
    for text, message in [
        ("world = 3", "must be a cachestate.World"),
        ("world = cs.World('ud', [], max)", "hashable state"),
        ("world = cs.World('udx', 0, lambda n, move: n)", "w.py has 'x'"),
        ("world = cs.World('ud', 0, lambda n, move: n, lambda n: n.name)", "label raises AttributeError"),
        ("world = cs.World('ud', 0, lambda n, move: None)", "gives no word a label"),
    ]:
        Path("w.py").write_text(f"import cachestate as cs\n{text}\n")
        assert message in refused("evaluate", "m.pt", "--expect", "w.py")
    assert "needs --expect" in refused("extract", "m.pt", "--labels", "legal")
    Path("w.py").write_text("import cachestate as cs\nworld = cs.World('ud', 0, lambda n, move: n + 1)\n")
    assert "at most 20,000 states" in refused("evaluate", "m.pt", "--expect", "w.py", "--certify")
    assert "has no labels" in refused("evaluate", "m.pt", "--expect", "w.py", "--labels", "argmax")
    assert "`evaluate`" in refused("explain", "m.pt", "--expect", "w.py", "--out", "page.html")


def test_extraction_prints_a_worlds_own_names(run):
    world = grid()
    result = cs.extract(
        language_model("NSEW", moves_after(world)), labels="support", threshold=0.05, alphabet="NSEW", expect=world
    )
    assert result.expect.ok and result.expect.mapping[result.state_of("NW")] == "(0, 0)"


@pytest.mark.parametrize("world", [grid(), half_line()])
@pytest.mark.parametrize("labels", ["legal", "support"])
def test_extraction_takes_legal_moves_and_large_worlds(world, labels):
    moves, word = moves_after(world), legal_words(world, 5)[-1]
    options = {"labels": labels, "expect": world} | ({"threshold": 0.05} if labels == "support" else {})
    assert cs.extract(language_model(world.alphabet, moves, 8), **options).expect.ok
    flawed = language_model(world.alphabet, lambda prefix: [] if prefix == word else moves(prefix), 8)
    verdict = cs.extract(flawed, **options).expect
    assert (verdict.counterexample, verdict.exact_length, verdict.state) == (word, 4, str(world.state_of(word)))


def test_a_model_trained_on_a_world_is_proved_to_make_legal_moves():
    model = cs.train(grid(), max_length=5, width=32, steps=300)
    evaluation = cs.evaluate(model, grid(), certify=True)
    assert evaluation.ok and evaluation.certificate["labels"] == "legal" and cs.check(model, evaluation.certificate).ok
    forged = evaluation.certificate
    forged["automaton"]["labels"][0] = "<eos>"
    assert not cs.check(model, forged).ok


def test_training_on_a_game_teaches_its_end_and_a_worlds_labels_are_taught_as_they_are():
    model = cs.train("zoo:tictactoe", max_length=10, width=16, steps=150)
    assert model.config["outputs"][model.logits("012345687")[-1].argmax()] == "<eos>"
    assert cs.train("zoo:othello", max_length=4, width=8, steps=1).config["outputs"][-2:] == ["h8", "<eos>"]
    assert cs.train(grid(label=lambda cell: cell[0]), steps=1).config["outputs"] == ["0", "1", "2"]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("label", [None, lambda state: state == 2])
def test_with_accept_a_model_must_not_accept_illegal_words(is_large, label):
    def step(state, move):  # the one finished game in range is aa; c begins a word without end
        if move == "c":
            return state - 1 if is_large and state <= 0 else None
        return state + 1 if move == "a" and state in (0, 1) else None

    world, options = cs.World("abc", 0, step, label), {"labels": "support", "accept": "<eos>", "threshold": 0.05}
    assert cs.evaluate(language_model("abc", moves_after(world), 5), world, **options).ok
    lenient = language_model("abc", lambda word: moves_after(world)(word) + ["b"] * (not word), 5)
    evaluation = cs.evaluate(lenient, world, failures=True, **options)
    assert evaluation.counterexample == evaluation.failures[0].word == ("b",)


def test_a_partial_automaton_with_accept_must_have_its_missing_moves_forbidden():
    partial = cs.Automaton("ab", [[1, 2], [2, 2], [2, 2]], [None, "accept", "dead"], missing=2)
    lenient = language_model("ab", lambda word: [] if word else ["a", "b"], 4)
    assert cs.extract(
        lenient, expect=partial, labels="support", accept="<eos>", threshold=0.05
    ).expect.counterexample == ("b",)


@pytest.mark.parametrize("label", [lambda height: None, lambda height: "u" if height > 50 else None])
def test_a_large_world_that_scores_no_word_in_range_is_refused(label):
    with pytest.raises(cs.Error, match="nothing to compare"):
        cs.evaluate(language_model("ud", lambda word: ["u"]), half_line(label))


def test_a_large_world_with_labels():
    model = language_model("ud", lambda word: ["u"])
    assert cs.evaluate(model, half_line(lambda height: "d" if height == 8 else None)).counterexample == ("u",) * 8
    with pytest.raises(cs.Error, match="expected labels are 'x'"):
        cs.evaluate(model, half_line(lambda height: "x"))
    with pytest.raises(cs.LimitError, match="training on labels"):
        cs.train(half_line(lambda height: height % 2))


def test_the_example_world_is_a_source(run):
    code, out, _ = run("convert", Path(__file__).parent.parent / "examples" / "grid_world.py")
    assert code == 0 and "N,S,E,W" in out
