"""Why a length is left unproved, as the report words it. More time is sure to help only with the first."""

BUDGET = "budget"
LOOSE_BOUND = "loose bound"
NEAR_TIE_REASON = "near tie"
PAST_A_DIFFERENCE = "past a difference"
