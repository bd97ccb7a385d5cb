import sys

from captionry_jobs.cli import main

sys.exit(main())
