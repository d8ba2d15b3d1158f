"""Usage: MODEL OUTPUT RANK. One of two processes that run a Llama, with each fault in turn."""

import sys
from pathlib import Path

from tests.support.transformers_runs import TOKENS, load, lockstep, torch

FAULTS = ("none", "all-reduce-dropped", "bias-doubled", "shards-exchanged")
RANKS = 2


def split(model, rank, fault):
    """As Megatron does. The fault is in layer 1's feed-forward block."""
    for path, module in model.named_modules():
        if not path.endswith("_proj"):
            continue
        here = fault if path.startswith("model.layers.1.mlp") else "none"
        own = RANKS - 1 - rank if here == "shards-exchanged" and "up_proj" in path else rank
        sums = path.endswith(("o_proj", "down_proj"))
        module.weight.data = module.weight.chunk(RANKS, int(sums))[own].clone()
        if not sums:
            module.bias.data = module.bias.chunk(RANKS)[own].clone()
            continue

        def forward(x, module=module, here=here):
            part = torch.nn.functional.linear(x, module.weight)
            if here == "bias-doubled":
                part += module.bias
            if here != "all-reduce-dropped":
                torch.distributed.all_reduce(part)
            return part if here == "bias-doubled" else part + module.bias

        module.forward = forward
    return model


def main():
    folder, output, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.distributed.init_process_group(
        "gloo", f"file://{output}/store", rank=rank, world_size=RANKS
    )
    for fault in FAULTS:
        model = split(load(folder), rank, fault)
        with torch.no_grad(), lockstep.record(model, output / fault / f"rank{rank}"):
            model.generate(torch.tensor([TOKENS[:12]]), max_new_tokens=3, pad_token_id=0)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
