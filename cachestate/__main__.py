"""Runs the command line as `python -m cachestate`."""

from cachestate.cli import program

raise SystemExit(program())
