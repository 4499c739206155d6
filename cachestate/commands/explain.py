"""Show where a model keeps its state, in one page."""

import json
from argparse import ArgumentParser, Namespace

from cachestate.base.files import write_whole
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
    lines = [text.summary(explanation.result), ""]
    lines += [f"head {row['block']}.{row['head']} reads {row['formula']}: {row['text']}" for row in report["summaries"]]
    lines.append(f"wrote {arguments.out}")
    print(text.with_statement("\n".join(lines), explanation.result))
    return DONE if explanation.result.fits else UNSETTLED
