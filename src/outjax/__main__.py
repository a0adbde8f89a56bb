import sys

from outjax.cli import main

sys.exit(main())
