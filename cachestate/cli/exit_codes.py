"""The exit codes of the command line."""

DONE, DIFFERS, BAD_INPUT, UNSETTLED = 0, 1, 2, 3
INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
EXIT = {"agrees": DONE, "differs": DIFFERS, "unsettled": UNSETTLED}  # by a verdict's status
