from cachestate.cli import main

raise SystemExit(main())
