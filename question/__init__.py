"""What is asked of a model, how a model is run, and what can be found out."""
