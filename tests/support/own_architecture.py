"""An architecture that transformers does not have. Tests copy this into a model's folder.

A layer mixes tokens by an average that decays at a learned rate for each channel, and calls one
gated block twice.
"""

import torch
import transformers


class FadeConfig(transformers.PreTrainedConfig):
    model_type = "fade"
    vocab_size: int = 320
    hidden_size: int = 48
    num_hidden_layers: int = 3
    odd_op: bool = False


class Fade(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.zeros(size))

    def forward(self, x):
        kept, state, rows = self.rate.float().sigmoid(), 0, []
        for row in x.float().unbind(1):
            state = kept * state + (1 - kept) * row
            rows.append(state)
        return torch.stack(rows, 1).to(x.dtype)


class FadeLayer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        size, self.odd_op = config.hidden_size, config.odd_op
        self.norm = torch.nn.LayerNorm(size)
        self.fade = Fade(size)
        self.block = torch.nn.Linear(size, 2 * size)

    def forward(self, x):
        x = x + self.fade(self.norm(x))
        for _ in range(2):
            x = x + torch.nn.functional.glu(self.block(x))
        return torch.special.i0(x / 9) * x if self.odd_op else x


class FadeForCausalLM(transformers.PreTrainedModel):
    config_class = FadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = torch.nn.ModuleList(
            FadeLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **_):
        x = self.table(input_ids)
        for layer in self.layers:
            x = layer(x)
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(x))
