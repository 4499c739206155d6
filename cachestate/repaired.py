"""The result of `cachestate.repair`, which fine-tunes a model in rounds until it provably agrees with an automaton."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cachestate.evaluation import Evaluation, evaluation_of
from cachestate.finetuning.changes import Changes
from cachestate.models.transformer import Transformer
from cachestate.pipeline.repair import RepairRun
from cachestate.report import Reported
from cachestate.util.files import PathLike, write_folder


@dataclass(frozen=True, repr=False, kw_only=True)
class Repair(Reported):
    """A fine-tuned copy of a model, and what is proved about it. It prints as its `result` does.

    Attributes:
        model: The new model. If no round's model was proved, it is the one whose shortest known counterexample is
            longest, which may be the model before any fine-tuning.
        result: Its `Evaluation` against the specification, the automaton that it should follow.
        changes: How far the weights moved, and how much the model's outputs changed.
        stopped: None if the model is proved at all requested word lengths. Otherwise it is "budget" if the time or
            computation ran out, "stalled" if training made too little progress, or "diverged" if the loss stopped being
            finite.
    """

    model: Transformer
    result: Evaluation
    changes: Changes
    stopped: str | None
    _run: RepairRun

    def __repr__(self) -> str:
        return f"Repair(proved={self.proved}, exact_length={self.result.exact_length})"

    def __str__(self) -> str:
        return str(self.result)

    @property
    def proved(self) -> bool:
        """Whether the new model is proved to agree with the specification at all requested word lengths."""
        return self.stopped is None

    @property
    def certificate(self) -> dict[str, Any]:
        """The proof about the new model as JSON data, which `cachestate.check` can recheck."""
        return self.result.certificate

    @property
    def report(self) -> dict[str, Any]:
        """The JSON report of `result`, with an added entry "repair", whose keys are listed in docs/repair.md."""
        counts = {"proved": self.proved, "stopped": self.stopped, "rounds": self._run.rounds, "steps": self._run.steps}
        return self.result.report | {"repair": counts | asdict(self.changes)}

    def save(self, path: PathLike) -> None:
        """Write the new model: as a Hugging Face folder if it came from one or from the Hub, and else as one file.

        Args:
            path: The file or folder to write. Each file is replaced atomically.

        Raises:
            Error: If it cannot be written.
        """
        if (files := self._run.parameters.files(self._run.tensors)) is None:
            self.model.save(path)
        else:
            write_folder(Path(path), files)


def repair_of(run: RepairRun) -> Repair:
    """Build the public result from the internal record of a finished repair."""
    result = evaluation_of(run.model, run.verified)
    return Repair(model=run.model, result=result, changes=run.changes, stopped=run.stopped, _run=run)
