"""A small random model of every family and RoPE scaling, as arguments to make-model."""

import json

LLAMA3 = ("--rope-scaling", "llama3", "--rope-theta", 500000, "--original-context", 64)
LINEAR = ("--rope-scaling", "linear", "--rope-factor", 4)
YARN = ("--rope-scaling", "yarn", "--rope-factor", 4, "--original-context", 128, "--context", 512)

RECIPES = {
    "llama": (),
    "llama-biases": ("--biases",),
    "llama-linear": LINEAR,
    "llama-llama3": (*LLAMA3, "--tied"),
    "llama-yarn": YARN,
    "mistral": ("--family", "mistral", "--window", 12),
    "qwen2": ("--family", "qwen2", "--window", 12),
    "qwen2-yarn": ("--family", "qwen2", *YARN, "--tied"),
    "qwen3": ("--family", "qwen3", "--head-dim", 24, "--window", 12),
    "gemma2": ("--family", "gemma2", "--head-dim", 24, "--score-cap", 3, "--logit-cap", 2),
    "gemma3": ("--family", "gemma3_text", "--layers", 7, "--head-dim", 24, "--rope-theta", 1e6),
    "gemma3-linear": ("--family", "gemma3_text", "--layers", 7, "--rope-theta", 1e6, *LINEAR),
    "phi3": ("--family", "phi3", "--window", 12),
    "phi3-partial": ("--family", "phi3", "--rotated", 12),
}


def configure(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    return folder
