"""What every way of watching llama.cpp has in common."""

from typing import Any

import numpy as np

from lockstep.dump import Dump
from lockstep_llama.steps import Step
from lockstep_llama.tensors import Tensor


class Recorder:
    """This one takes only the tokens and the logits. Without a dump it writes nothing."""

    def __init__(self, dump: Dump | None = None) -> None:
        self.dump = dump
        self.has_enough = False  # which stops the graph
        self.rows = 0  # of this step
        self.length = 0  # of the sequence, with this step

    def start_step(self, step: Step) -> None:
        self.rows = len(step.tokens)
        self.length += self.rows
        if self.dump is None:
            return
        self.dump.open_step(np.array(step.tokens, np.int32))
        sequences = step.sequences if any(step.sequences) else []
        for name, own in (("sequences", sequences), ("fork", step.forks), ("rewind", step.rewinds)):
            if own:
                self.dump.save(name, np.array(own, np.int32))

    def wants(self, tensor: Tensor) -> bool:
        """Asked before each node is computed. To want one ends a fused kernel there."""
        return False

    def take(self, tensor: Tensor) -> None:
        pass

    def finish_step(self, logits: Any) -> None:
        self.write("logits", logits)
        if self.dump is not None:
            self.dump.finish_step()

    def write(self, name: str, values: Any) -> None:
        if self.dump is not None:
            self.dump.save(name, values.reshape(self.rows, -1))
