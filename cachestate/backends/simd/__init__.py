"""Forward passes in float32, and the rule by which their labels are held to the model's own pass."""
