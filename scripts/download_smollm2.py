"""download_model.py for SmolLM2-135M-Instruct, under the name that users' scripts know."""

import subprocess
import sys
from pathlib import Path

script = Path(__file__).with_name("download_model.py")
sys.exit(subprocess.call([sys.executable, script, "HuggingFaceTB/SmolLM2-135M-Instruct"]))
