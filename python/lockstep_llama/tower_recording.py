"""Records an encoder of text, or an mmproj file's tower, as a dump of one call."""

from typing import Any

import numpy as np

from lockstep.dump import PRECISIONS, Dump
from lockstep_llama import Refusal
from lockstep_llama.projector import Projector
from lockstep_llama.recorder import Recorder
from lockstep_llama.session import Session
from lockstep_llama.tensors import Tensor

# No module of a model gives what these do.
_STEPS_ON_THE_WAY = {"IM2COL", "CPY", "NORM", "SOFT_MAX"}


class _NodeRecorder(Recorder):
    def wants(self, tensor: Tensor) -> bool:
        assert self.dump
        kind = tensor.source(0).type_name if tensor.op in ("MUL_MAT", "GET_ROWS") else "f32"
        if kind not in PRECISIONS:
            raise Refusal(f"an encoder or a projector must be in F32, F16 or BF16, not in {kind}")
        # Even with f32 weights, ggml takes GELU and flash attention through f16.
        kinds = kind, "f16", self.dump.meta.get("precision", "f16")
        self.dump.meta["precision"] = max(kinds, key=PRECISIONS.index)
        return not tensor.is_view and tensor.op not in _STEPS_ON_THE_WAY

    def take(self, tensor: Tensor) -> None:
        assert self.dump
        if (values := tensor.values()).size > 0:
            self.dump.keep(f"ggml.{tensor.name or tensor.op}", values.squeeze())


class _PixelRecorder(Recorder):
    pixels: Any = None

    def wants(self, tensor: Tensor) -> bool:
        return any(one and one.name == "inp_raw" for one in tensor.sources)

    def take(self, tensor: Tensor) -> None:
        self.pixels = next(one for one in tensor.sources if one and one.name == "inp_raw").values()
        self.has_enough = True


def record_encoder(session: Session, dump: Dump) -> tuple[Any, Any]:
    """Returns its result, and that of a run that is not observed."""
    _, unobserved = session.embed(Recorder())
    dump.open_call()
    is_pooled, result = session.embed(_NodeRecorder(dump))
    dump.save("input_ids", np.array([session.steps[0].tokens]))
    dump.save("pooled_embedding" if is_pooled else "last_hidden_state", result)
    dump.save_call({"inputs": ["input_ids"]})
    dump.finish_step()
    return result, unobserved


def record_projector(projector: Projector, dump: Dump) -> tuple[Any, Any]:
    """The same for the image's first tile. All tiles go through the same tower."""
    tiles = []
    for tile in projector.tiles:
        projector.encode(tile, recorder := _PixelRecorder())
        if recorder.pixels is None:
            raise Refusal("this projector's graph has no input of pixels")
        tiles.append(recorder.pixels)
    dump.open_call()
    result = projector.encode(projector.tiles[0], _NodeRecorder(dump))
    dump.save("pixel_values", tiles[0])
    dump.save("pooler_output", result)
    if len({one.shape for one in tiles}) == 1:
        dump.save("all_pixel_values", np.concatenate(tiles))
    dump.save_call({"function": "get_image_features", "inputs": ["pixel_values"]})
    dump.finish_step()
    return result, projector.encode(projector.tiles[0], Recorder())
