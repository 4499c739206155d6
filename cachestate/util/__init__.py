"""What every other package stands on. Nothing here knows of automata or transformers."""
