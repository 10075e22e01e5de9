from seamops._kit.cli import main

raise SystemExit(main())
