"""The reasons that a report gives for leaving the words of some length unproved.

More time is sure to help only with `BUDGET`.
"""

BUDGET = "budget"  # the time or computation ran out before the length was seriously attempted
LOOSE_BOUND = "loose bound"  # the lower bound on the margin (the logit gap to another label) stayed too weak
NEAR_TIE_REASON = "near tie"  # some word's margin is so small that rounding could change its label
PAST_A_DIFFERENCE = "past a difference"  # model and automaton differ on a shorter word, so no proof was sought
