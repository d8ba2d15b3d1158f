"""Puts a model in the Hugging Face cache and prints its folder. Usage: OWNER/NAME"""

import sys

from huggingface_hub import snapshot_download

print(
    snapshot_download(
        sys.argv[1], allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"
    )
)
