"""The loop of `repair`: verify the model, fine-tune it on what the verification found, and verify it again.

This is counterexample-guided training, until bounds on the logits prove that the model labels words as an automaton
does. Each round hands on *suspects*: any counterexamples, and the words at which those bounds were weakest. A
verification is a run of `evaluate` with a proof, on the model as it would be loaded after saving. Its `main` is the
comparison with the expected automaton, the `hypothesis`. The *task* says how words become tokens and logits become
labels. The *schedule* divides the budget among the methods of verification, in *work* (roughly, multiplications).
"""

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from cachestate.automata.moore import symbol_numbers
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.finetuning.changes import Changes, changes_of
from cachestate.finetuning.parameters import Parameters, parameters_of
from cachestate.finetuning.tuner import MAX_SUSPECTS, RATE_IF_RIGHT, RATE_IF_WRONG, Diverged, FineTuner
from cachestate.models.checkpoints.pickles import read_torch_file
from cachestate.models.model import config_of, limit_of
from cachestate.models.optimisers import Weights
from cachestate.models.transformer import Transformer, hash_of, save_dictionary
from cachestate.pipeline.evaluation import EvaluationRun, evaluate_once
from cachestate.pipeline.expectations import expected_of
from cachestate.pipeline.model_run import load_and_run, load_converted
from cachestate.proof.any_length.methods import has_proof_for_all_lengths
from cachestate.proof.cases import can_bound
from cachestate.tasks.conditions import conditions_of, has_conditions
from cachestate.tasks.evaluation_options import RepairOptions
from cachestate.tasks.options import ALL
from cachestate.util.budget import WORK_PER_SECOND, Budget, OutOfTime
from cachestate.util.errors import Error, LimitError
from cachestate.util.files import errors_prefixed_with
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.progress import announce
from cachestate.verification.bounds_stage import ProvedByBounds
from cachestate.verification.evidence import Refuted
from cachestate.verification.schedule import Schedule

FORMAT, VERSION = "cachestate-repair", 1  # these identify the file from which a repair resumes
MAX_WEIGHTS = 20_000_000  # training holds about ten copies of the weights, and no proof reaches such a model anyway
MAX_SUSPECT_LENGTH = 10_000  # symbols; a longer counterexample could not be trained on
MIN_STEPS = 100  # a shorter round would hardly be past its warm-up
TRAINING_SHARE = 0.7  # the most of the remaining budget for one round's steps
TRAINING_TIME_SHARE = 0.85  # the same for the remaining time; it is larger, so that the work usually ends first
BRIEF_PROOF = 8  # a verification gets this many times less work if the model is known to have a wrong word
# A verification measures accuracy only briefly, since its proof is what counts.
BRIEF_ACCURACY: dict[str, Any] = {"samples": 256, "counting_seconds": 0.2, "accuracy_share": 0.05}


@dataclass
class Progress:
    """The state after a round, from which an interrupted repair resumes."""

    identity: str  # a hash of the model, the automaton and the seed
    tensors: Weights  # the latest values of the parameters
    best: Weights  # those with the highest `_standing`
    best_standing: list[float]
    rate: float = RATE_IF_WRONG  # the peak learning rate for the next round
    rounds: int = 0
    steps: int = 0
    suspects: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class RepairRun:
    """A finished repair. `model` has the `tensors` as its parameters, and `verified` is its verification."""

    model: Transformer
    verified: EvaluationRun
    parameters: Parameters
    tensors: Weights
    changes: Changes
    rounds: int
    steps: int
    stopped: str | None  # None if the model is proved; else "budget", "diverged" or "stalled" (errors stayed frequent)


def is_proved(run: EvaluationRun) -> bool:
    """Return whether a verification has a proof for all the word lengths that were asked for."""
    result = run.main.result
    return result.all_lengths or (result.is_exact and result.scope.is_covered_by(result.certified_length))


def repair_model(
    source: Any, expect: Any, options: RepairOptions, schedule: Schedule, resume: Path | None
) -> RepairRun:
    """Load a model and repair it. After each round its progress is saved in `resume`, from which it also starts."""
    if options.task is not None:
        raise Error("`repair` needs one token for each symbol; give `alphabet=` and `prompt=` in place of `task=`")
    model, backend = load_converted(source, options, schedule, "`repair`")
    if (weights := sum(tensor.numel() for tensor in model.weights.values())) > MAX_WEIGHTS:
        raise LimitError(f"the model has {weights:,} weights, and the limit for `repair` is {MAX_WEIGHTS:,}")
    if options.max_length is None and limit_of(model) is None and has_proof_for_all_lengths(backend.exact):
        options = replace(options, max_length=ALL)
    return _Repair(model, source, expect, options, schedule, backend).run(resume)


class _Repair:
    """The rounds of one repair, which share its budget."""

    def __init__(
        self,
        model: Transformer,
        source: Any,
        expect: Any,
        options: RepairOptions,
        schedule: Schedule,
        backend: MixedPrecisionBackend,
    ) -> None:
        self.model, self.options, self.schedule = model, options, replace(schedule, **BRIEF_ACCURACY)
        self.expected = partial(expected_of, expect, options=options)
        if (one := self.expected(backend.task)[0]).compares_probabilities or not has_conditions(
            one.task or backend.task
        ):
            raise Error('`repair` needs an automaton\'s labels; give `labels="argmax"`, "legal" or "support"')
        self.has_bounds = can_bound(backend.exact)  # `exact` runs the model, usually in float64
        named = model if options.vocab is None else model.with_vocab(options.vocab)
        self.parameters, self.config = parameters_of(named, source), config_of(named)
        self.budget = Budget.of(schedule.repair_seconds, options.seconds, options.memory, options.progress)

    def run(self, resume: Path | None) -> RepairRun:
        """Verify the model as it is, and then take rounds until it is proved or the budget ends."""
        model, verified = self.verify(self.model, self.schedule.first_proof_seconds)
        task, hypothesis = verified.main.task, verified.main.hypothesis
        assert hypothesis is not None
        # The inequalities that the logits must meet in each state. `detailed` is the automaton with the labels that are
        # read from the logits, such as a set of next tokens where the user sees only "accept" or "reject".
        conditions = conditions_of(task, hypothesis.detailed)
        if (length := min(conditions.length, hypothesis.provable_length(task))) < task.max_length:
            raise Error(
                f"no weights could agree with the specification: at length {length + 1} it gives a label that the "
                "model's outputs cannot; check `outputs=` and `labels=`"
            )
        tuner = FineTuner(self.parameters, self.config, task, conditions, self.budget.memory)
        initial = self.parameters.initial
        identity = (
            f"{hash_of(self.model)} {task.tokens} {task.scope} {hypothesis.detailed.delta} {conditions.signs.tolist()}"
        )
        identity = hashlib.sha256(f"{identity} {self.options.seed}".encode()).hexdigest()
        progress = Progress(identity, initial, initial, _standing(verified), suspects=_suspects(verified))
        if is_proved(verified):  # the saved model may differ, by rounded weights or the token names of `vocab=`
            model, verified = self.verify(self.parameters.model(initial), self.schedule.round_proof_seconds)
        stopped: str | None = None
        if not is_proved(verified):
            if tuner.needed_bytes > self.budget.memory:
                raise LimitError(
                    f"fine-tuning this model takes about {tuner.needed_bytes / 1e9:.2g} GB; raise `memory=`"
                )
            progress = _resumed(progress, resume)
            stopped, proved = self.take_rounds(tuner, progress, resume)
            model, verified = proved or self.verify(self.parameters.model(progress.best), None)
        changes, stopped = changes_of(tuner, progress.best, self.options.seed), None if is_proved(verified) else stopped
        return RepairRun(
            model, verified, self.parameters, progress.best, changes, progress.rounds, progress.steps, stopped
        )

    def take_rounds(
        self, tuner: FineTuner, progress: Progress, resume: Path | None
    ) -> tuple[str | None, tuple[Transformer, EvaluationRun] | None]:
        """Update `progress` round by round. Return why they gave up, or else the model with its proof."""
        whole, self.budget = self.budget, self.budget.part(1 - self.schedule.last_proof_share)
        try:
            while (affordable := int(TRAINING_SHARE * self.budget.work / tuner.step_work)) >= MIN_STEPS:
                before = progress.tensors
                if proved := self.take_round(tuner, progress, min(affordable, self.schedule.repair_steps)):
                    return None, proved
                if resume is not None:
                    save_dictionary({"format": FORMAT, "version": VERSION, **vars(progress)}, resume)
                if progress.rounds > 1 and self.options.seconds is None and tuner.has_stalled(before, progress.tensors):
                    return "stalled", None
        except Diverged:
            return "diverged", None
        except OutOfTime:
            if INTERRUPT_REQUESTED.is_set():
                raise KeyboardInterrupt from None
        finally:
            self.budget = whole
        return "budget", None

    def take_round(self, tuner: FineTuner, progress: Progress, steps: int) -> tuple[Transformer, EvaluationRun] | None:
        """Fine-tune, and verify. Return the model and its verification if it is proved."""
        # On a slow machine the clock ends the training first, and must leave time to verify its result.
        training = replace(self.budget.part(TRAINING_TIME_SHARE), work=self.budget.work)
        progress.tensors, steps, seems_right, found = tuner.run_round(
            progress.tensors, progress.rounds, progress.rate, steps, progress.suspects, self.options.seed, training
        )
        progress.rounds, progress.steps = progress.rounds + 1, progress.steps + steps
        seconds = self.schedule.round_proof_seconds if seems_right else self.schedule.round_proof_seconds / BRIEF_PROOF
        model, verified = self.verify(self.parameters.model(progress.tensors), seconds)
        result, progress.suspects = (
            verified.main.result,
            (progress.suspects + found + _suspects(verified))[-MAX_SUSPECTS:],
        )
        progress.rate = RATE_IF_RIGHT if result.refutation is None else RATE_IF_WRONG
        if is_proved(verified) or _standing(verified) > progress.best_standing:
            progress.best, progress.best_standing = progress.tensors, _standing(verified)
        if is_proved(verified):
            return model, verified
        if self.options.progress:
            wrong = "" if result.refutation is None else f", and wrong at {result.refutation.length:,}"
            announce(f"after round {progress.rounds} the model is right up to length {result.exact_length:,}{wrong}")
        return None

    def verify(self, model: Transformer, seconds: float | None) -> tuple[Transformer, EvaluationRun]:
        """Evaluate a model with about `seconds` of work, or if None, all that is left. Ctrl-C ends the whole repair."""
        budget, schedule = self.budget, self.schedule
        if seconds is not None:
            budget = budget.part(min(seconds * WORK_PER_SECOND / max(budget.work, 1), 1))
            # If the model's logits can be bounded, most of the budget goes to that, and little to running every word.
            schedule = replace(schedule, label_stages=schedule.repair_stages) if self.has_bounds else schedule

        def attempt(backend: Any, options: Any, expected: Any, schedule: Schedule, _: Budget, executor: Any) -> Any:
            return evaluate_once(backend, options, expected, schedule, budget, executor)

        _, run = load_and_run(
            attempt, model, replace(self.options, config=None, tokenizer=None), self.expected, schedule
        )
        if run.was_interrupted:
            raise KeyboardInterrupt
        return model, run


def _standing(run: EvaluationRun) -> list[float]:
    """Rank a model by the length of its shortest known wrong word, and then by the length up to which it is right."""
    result = run.main.result
    return [math.inf if result.refutation is None else result.refutation.length, result.exact_length]


def _suspects(run: EvaluationRun) -> list[list[int]]:
    """Return the words at which a verification's bounds were weakest, and then its counterexamples."""
    evidence, alphabet = run.main.result.evidence, run.main.task.alphabet
    weak = [[*word] for item in evidence if isinstance(item, ProvedByBounds) for word in item.weak_words]
    wrong = [item.word for item in evidence if isinstance(item, Refuted) and item.length <= MAX_SUSPECT_LENGTH]
    return weak + [[*symbol_numbers(alphabet, word)] for word in wrong]


def _resumed(fresh: Progress, path: Path | None) -> Progress:
    """Return the progress that is saved in the file, or `fresh` if there is no file."""
    if path is None or not path.exists():
        return fresh
    with errors_prefixed_with(path):
        stored = read_torch_file(path)
        if not isinstance(stored, dict) or (stored.get("format"), stored.get("identity")) != (FORMAT, fresh.identity):
            raise Error("this file is of a repair with another model or other settings; remove it, or choose another")
    return Progress(**{key: stored[key] for key in vars(fresh)})
