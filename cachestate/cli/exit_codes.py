"""The exit codes of the command line."""

# DIFFERS: the model and the automaton disagree, or a certificate (a saved proof that they agree) is rejected.
# UNSETTLED: neither agreement nor a difference was established, or no small automaton fits the model.
DONE, DIFFERS, BAD_INPUT, UNSETTLED = 0, 1, 2, 3
INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
EXIT = {
    "agrees": DONE,
    "differs": DIFFERS,
    "unsettled": UNSETTLED,
}  # for each outcome of a comparison with an automaton
