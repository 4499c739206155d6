"""Checkpoints and live modules of other programs, each converted into our one model."""
