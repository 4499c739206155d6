"""The search for a proof. Nothing here has to be trusted: the checker follows its hints, and bounds them anew."""
