"""Usage: FOLDER DUMP trusted|untrusted WANTED OUTPUT.

The lockstep program runs this for a golden. It writes DUMP, whose one call has just the inputs that
the model's own processor makes of the "prompt", "tokens", "images" and "audio" in the file WANTED.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.describing.command import answer, start_transformers
from lockstep.describing.views import CannotDescribe


def _with_text(processor: Any, prompt: str, images: list[Any]) -> Any:
    """A prompt that does not place the images itself becomes a user's turn, after them."""
    token = str(getattr(processor, "image_token", None) or "")
    if token and token not in prompt and getattr(processor, "chat_template", None):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
        turn = {"role": "user", "content": content}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    return processor(text=prompt, images=images, return_tensors="np")


def _inputs_of(folder: Path, wanted: dict[str, Any], trusted: bool) -> dict[str, Any]:
    import transformers

    from lockstep.calls.audio import Clips
    from lockstep.calls.images import Images
    from lockstep.describing.source import config_of

    config, inputs = config_of(folder, trusted), {}
    prompt, ids = wanted["prompt"], [wanted["tokens"]] if wanted["tokens"] else None
    # Beside a tower, an encoder-decoder's text is for its decoder.
    is_a_reply = config.is_encoder_decoder and bool(wanted["images"] or wanted["audio"])
    if wanted["audio"]:
        clips = Clips(folder, wanted["audio"], trusted)
        inputs[clips.extractor.model_input_names[0]] = next(clips.allowed())[1]()
    if wanted["images"]:
        images = Images(folder, wanted["images"], trusted)
        if prompt is None or is_a_reply:
            inputs |= images.processor(images.upright, return_tensors="np")
        else:
            load = transformers.AutoProcessor.from_pretrained
            inputs |= _with_text(load(folder, trust_remote_code=trusted), prompt, images.upright)
    if prompt is not None and "input_ids" not in inputs:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        ids = [tokenizer(prompt)["input_ids"]]
    if ids:
        inputs["decoder_input_ids" if is_a_reply else "input_ids"] = ids
    if not inputs:
        raise CannotDescribe("give this model's input: --prompt, --tokens, --image or --audio")
    if config.is_encoder_decoder:
        inputs.setdefault("decoder_input_ids", [[config.decoder_start_token_id]])
    return inputs


def main() -> None:
    folder, dump, trust, wanted, output = sys.argv[1:]

    def work() -> Any:
        start_transformers()
        inputs = _inputs_of(Path(folder), json.loads(Path(wanted).read_bytes()), trust == "trusted")
        (step := Path(dump, "step0")).mkdir()
        for name, values in inputs.items():
            np.save(step / name, values)
        (step / "call.json").write_text(json.dumps({"inputs": list(inputs)}), encoding="utf-8")
        return {}

    answer(output, work)
