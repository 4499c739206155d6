"""One module for each subcommand, with `add_arguments` and `run`. Heavy imports wait until `run`."""

COMMANDS = ("compile", "extract", "verify", "convert", "zoo", "train", "check", "explain", "sweep")
