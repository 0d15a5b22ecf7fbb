import sys

from privarena.cli import main

sys.exit(main())
