"""The reasons that a report gives for leaving a length unproved. More time is sure to help only with `BUDGET`."""

BUDGET = "budget"
LOOSE_BOUND = "loose bound"
NEAR_TIE_REASON = "near tie"
PAST_A_DIFFERENCE = "past a difference"
