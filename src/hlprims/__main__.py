from hlprims.cli import main

raise SystemExit(main())
