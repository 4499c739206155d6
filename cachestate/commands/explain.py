"""Show where a model keeps its state, in one page."""

import json
from argparse import ArgumentParser, Namespace

from cachestate.automata.files import write_whole
from cachestate.commands import DONE, UNSETTLED, flags, text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--out", required=True, metavar="FILE", help="the HTML page to write")
    parser.add_argument("--report", metavar="FILE", help="write the page's numbers as JSON")
    flags.add_extraction(parser)


def run(arguments: Namespace) -> int:
    options = flags.extraction_options(arguments)
    flags.check_outputs(arguments.out, arguments.report)
    from cachestate.api import explain

    explanation = explain(arguments.model, **options)
    explanation.save(arguments.out)
    report = explanation.report
    if arguments.report:
        write_whole(arguments.report, json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    print(text.summary(explanation.result))
    for summary in report["summaries"]:
        print(f"head {summary['block']}.{summary['head']} reads {summary['formula']}: {summary['text']}")
    print(f"wrote {arguments.out}")
    return DONE if explanation.result.fits else UNSETTLED
