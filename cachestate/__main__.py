from cachestate.cli import program

raise SystemExit(program())
