import sys

from lockstep_llama.command import main

sys.exit(main())
