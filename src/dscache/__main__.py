from dscache.cli import main

raise SystemExit(main())
