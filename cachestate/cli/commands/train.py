"""Train a small transformer on an automaton, a process, or random play in a world."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from cachestate.automata.machine import Automaton
from cachestate.cli import flags, outputs
from cachestate.cli.commands.repair import write_repair
from cachestate.cli.exit_codes import DONE
from cachestate.pipeline.sources import load_training_source
from cachestate.util.errors import Error
from cachestate.util.files import is_stream

# The help text for each integer field of the trainer's `Settings`, which becomes a flag.
SETTINGS = {
    "max_length": "the number of symbols in a training word (default: 23)",
    "blocks": "the number of transformer blocks (default: 2)",
    "width": "the width of the residual stream (default: 48)",
    "heads": "the number of attention heads in a block (default: 4)",
    "steps": "the number of training steps (default: 3000, or 1000 with --certify)",
    "batch": "the number of words in a batch (default: 64)",
    "seed": "the random seed (default: 0)",
}
# With --certify, training is followed by a *repair*: fine-tuning until the model is proved to agree with the automaton
# on every word that it takes. Fewer steps come before it, since its own steps are on the hardest words and teach more.
CERTIFIED_STEPS = 1000


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cachestate train`."""
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE)
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="the model file to write; FILE.resume holds an unfinished run"
    )
    objective = "predict the next symbol (the default for a process, or a world without labels), or the source's labels"
    parser.add_argument("--objective", choices=("next", "labels"), default=SUPPRESS, help=objective)
    for name, text in SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=SUPPRESS, metavar="N", help=text)
    parser.add_argument(
        "--position-encoding",
        choices=("learned", "none", "alibi", "rotary"),
        default=SUPPRESS,
        help="with all but the default, learned, the model takes words of any length",
    )
    parser.add_argument(
        "--keep-every", type=int, metavar="N", help="also write FILE-STEP.pt every N steps, for `sweep`"
    )
    parser.add_argument("--rate", type=float, default=SUPPRESS, help="the peak learning rate (default: 0.01)")
    parser.add_argument(
        "--certify",
        action="store_true",
        help="then fine-tune the model until it is proved to give the source's labels, as `repair` does",
    )
    flags.add_reports(parser)


def run(arguments: Namespace) -> int:
    """Train the model, save it, print its loss beside the lowest possible loss, and return the exit code.

    The source, from which the training words come, is an automaton, a *process* (a hidden Markov model), or a *world*
    (a state machine with legal moves, such as a game). A source's *labels* are the outputs of its states.
    """
    # The file from which an interrupted run resumes. There is none if the model is written to a pipe or a device.
    resume = None if is_stream(arguments.out) else f"{arguments.out}.resume"
    certifies, repair_resume = arguments.certify or arguments.certificate, resume and f"{arguments.out}.repair.resume"
    if (arguments.report or arguments.plot) and not certifies:
        raise Error("--report and --plot are about the proof, and so need --certify")
    outputs.check_reports(arguments, arguments.out, resume)  # raises if one cannot be written, or is also an input
    source = load_training_source(arguments.source)
    from cachestate.models.trainer import Settings, Trainer

    given = {
        name: getattr(arguments, name)
        for name in (*SETTINGS, "objective", "position_encoding", "rate")
        if name in arguments
    }
    if certifies:  # the auxiliary loss encourages a previous-token head to form
        given = {"steps": CERTIFIED_STEPS, "auxiliary_loss": True} | given
        if isinstance(source, Automaton):  # it has labels, even if it also has probabilities
            given.setdefault("objective", "labels")
    trainer, checkpoint = Trainer(source, Settings(**given)), Path(resume) if resume else None

    def save_snapshot(step: int, weights: dict) -> None:
        """Save the model every `keep_every` steps, for `cachestate sweep`, which compares models across training."""
        if arguments.keep_every and step % arguments.keep_every == 0:
            out = Path(arguments.out)
            trainer.model(weights).save(out.with_stem(f"{out.stem}-{step:06}"))

    if certifies and trainer.settings.objective != "labels":
        raise Error("--certify proves labels, and so needs an automaton and --objective labels")
    model = trainer.fit(checkpoint, progress=True, observe=save_snapshot, saves_last_step=bool(certifies))
    if certifies:
        from cachestate.api import repair

        # The schedule holds the repair's time limit, which is shortened since training has used part of the time.
        options = {"seed": trainer.settings.seed, "progress": True, "schedule": arguments.schedule.after_training()}
        repaired = repair(model, arguments.source, checkpoint=repair_resume, **options)
        return write_repair(repaired, arguments, resume, repair_resume)
    model.save(arguments.out)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    loss, optimum = trainer.test(model)
    print(f"wrote {arguments.out}: {model}")
    print(f"loss {loss:.4f} nats on fresh words; the optimum is {optimum:.4f}, and the gap {loss - optimum:.4f}")
    return DONE
