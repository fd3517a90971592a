import sys

from graphedit.cli.main import main

sys.exit(main())
