"""Puts SmolLM2-135M-Instruct in the Hugging Face cache and prints its folder."""

from huggingface_hub import snapshot_download

print(
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
)
