"""Which of a tensor's rows are padding. Correct engines leave anything there: zeros if they skip
those tokens, and an average or zeros where attention has no key left."""

from math import inf
from typing import Any

from lockstep.describing.views import View, steps_behind

_MASKS_BY_TOKENS = {
    "decoder_input_ids": "decoder_attention_mask",
    "decoder_inputs_embeds": "decoder_attention_mask",
    "input_ids": "attention_mask",
    "inputs_embeds": "attention_mask",
}


def _sites_behind(nodes: list[dict[str, Any]], indices: set[int]) -> set[str]:
    for index in reversed(range(len(nodes))):
        if index in indices:
            indices = indices | set(nodes[index]["inputs"])
    return {nodes[index]["site"].partition(".request")[0] for index in indices}


def mask_of_padding(view: View, nodes: list[dict[str, Any]], inputs: dict[str, Any]) -> str | None:
    """The name of the input whose zeros are the view's rows of padding, if it has any."""
    masks = {name: inputs[name] for name in _MASKS_BY_TOKENS.values() if name in inputs}
    fitting = [
        name for name, one in masks.items() if one.shape == view.shape[:-1] and not one.all()
    ]
    if len(view.shape) != 3 or not fitting:
        return None
    steps = steps_behind([view], inf, lambda _: False)
    views = [view, *(one for step in steps for one in step.inputs)]
    read = {one.buffer.node - 1 for one in views if one.buffer.node}
    sources = _sites_behind(nodes, read)
    mask = next((mask for tokens, mask in _MASKS_BY_TOKENS.items() if tokens in sources), None)
    # A model that clears its padding itself, as before a convolution, needs it cleared.
    reads_mask = any(nodes[index]["site"].partition(".request")[0] == mask for index in read)
    clears_it = reads_mask and all(step.op != "softmax" for step in steps)
    return mask if mask in fitting and not clears_it else None
