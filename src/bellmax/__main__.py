import sys

from bellmax.cli import main

sys.exit(main())
