import os
import sys

if sys.path[0] == os.getcwd():  # noqa: PTH109 (pathlib would be imported from there)
    del sys.path[0]  # `python -m` puts the current directory first, and it may be a stranger's folder.

from bellmax.cli import main

sys.exit(main())
