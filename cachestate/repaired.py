"""The `Repair` that `cachestate.repair` returns, and its JSON report."""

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
        model: The new model. If none was proved, it is the one whose shortest known wrong word is longest.
        result: Its `Evaluation` against the specification, with the `certificate`.
        changes: How far the weights moved, and what became of the model's other behaviour.
        stopped: None if the model is proved over its whole range, and otherwise why it is not: "budget", "stalled" if
            training made too little progress, or "diverged" if the loss stopped being finite.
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
        """Whether the new model is proved to agree with the specification over its whole range."""
        return self.stopped is None

    @property
    def certificate(self) -> dict[str, Any]:
        """The proof about the new model as JSON data, for `cachestate.check`."""
        return self.result.certificate

    @property
    def report(self) -> dict[str, Any]:
        """The report of `result`, with the further key "repair". docs/repair.md lists its keys."""
        counts = {"proved": self.proved, "stopped": self.stopped, "rounds": self._run.rounds, "steps": self._run.steps}
        return self.result.report | {"repair": counts | asdict(self.changes)}

    def save(self, path: PathLike) -> None:
        """Write the new model: as a folder that `transformers` loads if it came from one, and else as a model file.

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
    """Make the result of a run."""
    result = evaluation_of(run.model, run.verified)
    return Repair(model=run.model, result=result, changes=run.changes, stopped=run.stopped, _run=run)
