import sys

from lighthouse_client.launch.cli import main

sys.exit(main())
