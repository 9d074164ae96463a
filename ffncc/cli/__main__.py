import sys

from ffncc.cli import main

sys.exit(main())
