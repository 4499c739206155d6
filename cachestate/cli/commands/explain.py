"""Show where a model keeps its state, in one page."""

import json
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from cachestate.cli import flags, outputs
from cachestate.cli.exit_codes import DONE, EXIT, UNSETTLED
from cachestate.util.files import write_atomically


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--out", required=True, metavar="FILE", help="the HTML page to write")
    parser.add_argument("--report", metavar="FILE", help="write the page's numbers as JSON")
    parser.add_argument("--expect", metavar="SOURCE", help="hold the model against this automaton, process or program")
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    outputs.check_outputs(arguments, arguments.out, arguments.report)
    from cachestate.api import explain
    from cachestate.cli.summary import summary, with_statement

    explanation = explain(arguments.model, expect=arguments.expect, schedule=arguments.schedule, **options)
    report, result = explanation.report, explanation.result
    parts = summary(result), _heads(report), _states(report), _sentences(report)
    files: list[outputs.Output] = [(arguments.out, explanation.save)]
    if arguments.report:
        content = json.dumps(report, indent=1, ensure_ascii=False) + "\n"
        files.append((arguments.report, partial(write_atomically, content=content)))
    outputs.write_each(files, with_statement("\n\n".join(filter(None, parts)), result))
    if result.expect is None:
        return DONE if result.fits else UNSETTLED
    return EXIT[result.expect.status]


def _heads(report: dict[str, Any]) -> str:
    from cachestate.interpret.page import percent
    from cachestate.interpret.sentences import along_words

    lines = [f"shares of labels are measured {along_words(report['replaced'])}"] if report["replaced"] else []
    for row in report["summaries"]:
        head = f"head {row['block']}.{row['head']}"
        if row["formula"] is None:
            lines.append(
                f"{head}: {row['text']} ({percent(row['kept_without'])} of the labels survive with no formula)"
            )
        elif "terms" in row:
            kept = f"{percent(row['kept'])} of the labels survive, and {percent(row['kept_without'])} with no formula"
            lines += [f"{head} reads ({kept})", *(f"    {term['text']}" for term in row["terms"])]
        else:
            lines.append(f"{head} reads {row['formula']}: {row['text']}")
    return "\n".join(lines)


def _states(report: dict[str, Any]) -> str:
    from cachestate.interpret.page import percent

    if not (sets := report["level_sets"] or {}).get("terms"):
        return ""
    terms = ", ".join(term["formula"] for term in sets["terms"])
    words = f"the prefixes of {report['replaced']['words']:,} sampled words"
    return f"the state follows from {terms} on {percent(sets['accuracy'])} of {words}"


def _sentences(report: dict[str, Any]) -> str:
    from cachestate.interpret.sentences import all_replaced, beliefs_held, where_kept

    why = report["wrong_word"] and report["wrong_word"]["text"]
    found = where_kept(report), all_replaced(report), beliefs_held(report["beliefs"]), why
    return "\n".join([*filter(None, found), *report["left_out"]])
