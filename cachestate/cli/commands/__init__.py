"""The subcommands, one module each, with the functions `add_arguments` and `run`.

A module's docstring is its command's one-line help. Slow imports, such as torch, are deferred to `run`.
"""

COMMANDS = (
    "compile",
    "extract",
    "evaluate",
    "verify",
    "convert",
    "zoo",
    "train",
    "repair",
    "check",
    "explain",
    "sweep",
)
