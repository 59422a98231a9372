from torchrepro.cli import main

raise SystemExit(main())
