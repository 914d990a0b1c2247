import sys

from madlib.cli import main

sys.exit(main())
