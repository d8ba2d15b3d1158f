"""Records a transformers model as it generates, and judges it.

Usage: python examples/check_transformers.py MODEL_FOLDER [DEVICE]
"""

import sys
import tempfile

import torch
import transformers

import lockstep

folder, device = [*sys.argv[1:], "cpu"][:2]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
with tempfile.TemporaryDirectory() as dump:
    with lockstep.record(model, dump):
        model.generate(torch.tensor([[1, 403, 407, 261]], device=device), max_new_tokens=3)
    lockstep.assert_agrees(dump, folder)
print("transformers agrees with the reference")
