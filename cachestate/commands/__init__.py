"""One module for each subcommand, with `add_arguments` and `run`. Heavy imports wait until `run`."""

COMMANDS = ("compile", "extract", "verify", "convert", "zoo", "train", "check", "explain", "sweep")
DONE, DIFFERS, BAD_INPUT, UNSETTLED = 0, 1, 2, 3
EXIT = {"agrees": DONE, "differs": DIFFERS, "unsettled": UNSETTLED}
