from trl_ext.cli import main

raise SystemExit(main())
