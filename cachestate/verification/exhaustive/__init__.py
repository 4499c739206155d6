"""The exhaustive test: every allowed word up to a length, in constant memory."""
