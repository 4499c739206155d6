"""Show what a model computes, how, and where it fails, in one page."""

import json
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE, EXIT, UNSETTLED
from cachestate.util.files import write_atomically

NAMING_NOTE = "What each head reads. Heads are named BLOCK.HEAD, and t is the current position."
NOTATION_NOTE = (
    "value(p) is what earlier blocks wrote at position p, source(t) is the position that the head attends to, and\n"
    "a head's value is what that head reads."
)
ABLATION_NOTE = (
    "A formula is tested by replacing the head's output with its output on another prefix that has the same length,\n"
    "the same last symbol and the same value of the formula. If the formula is right, no label changes. The control\n"
    "takes any prefix of that length and last symbol. This is measured {sample}."
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--out", required=True, metavar="FILE", help="the HTML page to write")
    parser.add_argument("--report", metavar="FILE", help="write the page's numbers as JSON")
    parser.add_argument("--expect", metavar="SOURCE", help="compare the model with this automaton, process or program")
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    """Analyse the model, write the HTML page and the JSON report, print the results, and return the exit code.

    A word's *label* is the model's answer on it. The exit code says whether the labels agree with the machine that the
    user expects or, if none is given, whether a small automaton fits them.
    """
    options = flags.extraction_options(arguments)
    outputs.check_outputs(arguments, arguments.out, arguments.report)
    from cachestate.api import explain
    from cachestate.cli.summary import summary, with_statement

    # `schedule` is not a flag: the program's `main` sets it to the stages of the run and their budgets.
    explanation = explain(arguments.model, expect=arguments.expect, schedule=arguments.schedule, **options)
    report, result = explanation.report, explanation.result
    parts = summary(result), _mechanism(report), _heads(report), _sentences(report)
    files: list[outputs.Output] = [(arguments.out, explanation.save)]
    if arguments.report:
        content = json.dumps(report, indent=1, ensure_ascii=False) + "\n"
        files.append((arguments.report, partial(write_atomically, content=content)))
    # Write the files, and print the parts with the result's statement, its summary in a few sentences.
    outputs.write_each(files, with_statement("\n\n".join(filter(None, parts)), result))
    if result.expect is None:
        return DONE if result.fits else UNSETTLED  # `fits` says that a small automaton was found
    return EXIT[result.expect.status]


def _heads(report: dict[str, Any]) -> str:
    """Format the formula for what each head reads, with the results of the test that `ABLATION_NOTE` describes.

    The report's "summaries" has a row for each head. A formula that was fitted to sampled words lists its "terms", such
    as counts or earlier symbols; one that was derived from the weights does not. "kept" is the share of labels that the
    test leaves unchanged, and "kept_without" that share in the control. "replaced" describes the test's sample of
    words.
    """
    from cachestate.interpret.page import percent
    from cachestate.interpret.sentences import sample_phrase

    rows = report["summaries"]
    lines = [NAMING_NOTE] if rows else []
    if any("value" in f"{row['formula']} {row['text']}" for row in rows):  # "text" describes the head in words
        lines.append(NOTATION_NOTE)
    if report["replaced"] and any(row["formula"] is None or "terms" in row for row in rows):
        lines.append(ABLATION_NOTE.format(sample=sample_phrase(report["replaced"])))
    for row in rows:
        head = f"head {row['block']}.{row['head']}"
        if row["formula"] is None:
            lines.append(f"{head}: {row['text']} ({percent(row['kept_without'])} of labels unchanged in the control)")
        elif "terms" in row:
            kept = f"{percent(row['kept'])}, against {percent(row['kept_without'])} in the control"
            more = f", and {len(row['terms']) - 1} more in the page" * (len(row["terms"]) > 1)
            lines.append(f"{head} reads {row['terms'][0]['text']}{more} (labels unchanged: {kept})")
        else:
            lines.append(f"{head} reads {row['formula']}: {row['text']}")
    if idle := ", ".join(f"{row['block']}.{row['head']}" for row in report["idle_heads"]):
        lines.append(f"idle heads, whose output never reaches the logits: {idle}")
    return "\n".join(lines)


def _mechanism(report: dict[str, Any]) -> str:
    """Format the sentences on how the model computes its state."""
    return f"How the model computes its state. {report['mechanism']}" if report["mechanism"] else ""


def _sentences(report: dict[str, Any]) -> str:
    """Format the results of the other analyses, and the notes on those that were skipped."""
    from cachestate.interpret import sentences

    found = (
        None if report["mechanism"] else sentences.ablation_sentence(report),  # the mechanism ends with these figures
        sentences.replacement_sentence(report["replacement"]),
        sentences.state_location_sentence(report),
        sentences.belief_sentence(report["beliefs"]),  # a hidden Markov model's distributions over its states
        report["why_wrong"],
    )
    return "\n".join([*filter(None, found), *report["left_out"]])
