"""`python -m decodeops`."""

from decodeops.cli import main

raise SystemExit(main())
