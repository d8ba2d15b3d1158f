"""Puts a model in the Hugging Face cache and prints its folder. Usage: OWNER/NAME"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download

name = sys.argv[1]
folder = snapshot_download(
    name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"
)
snapshot_download(name, allow_patterns="*_Pooling/config.json")
if not any(Path(folder).glob("*.safetensors")):
    snapshot_download(name, allow_patterns="onnx/model.onnx")
print(folder)
