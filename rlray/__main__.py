import sys

from rlray.cli import main

sys.exit(main())
