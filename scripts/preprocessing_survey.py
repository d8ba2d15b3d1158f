"""Measures how far correct libraries are from a model's own processor, in decoding, resizing and
resampling. It needs opencv-python, scikit-image (for its photographs) and scipy.

Usage: python -m scripts.preprocessing_survey VIT_FOLDER WHISPER_FOLDER LIBMTMD

LIBMTMD is that library of a llama.cpp before version 1.0, which holds stb_image.
"""

import ctypes
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from math import gcd
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import scipy.signal
import skimage.data
import soundfile
import soxr
import torch
from PIL import Image

from lockstep.calls.audio import Clips
from lockstep.calls.images import Images
from lockstep.calls.preprocessing import compare


def _sound(rate: int) -> Any:
    """Three seconds of a rising tone over a hiss."""
    times = np.arange(3 * rate) / rate
    hiss = np.random.default_rng(0).normal(0, 0.01, len(times))
    return 0.3 * (np.sin(2 * np.pi * (200 + 500 * times) * times) + hiss)


def _decoded_by_stb(library: Path, file: Path, shape: Any) -> Any:
    call = ctypes.CDLL(str(library))
    call.mtmd_helper_bitmap_init_from_file.restype = ctypes.c_void_p
    call.mtmd_bitmap_get_data.restype = ctypes.POINTER(ctypes.c_uint8)
    bitmap = ctypes.c_void_p(call.mtmd_helper_bitmap_init_from_file(None, bytes(file)))
    return np.ctypeslib.as_array(call.mtmd_bitmap_get_data(bitmap), shape)


def _of_images(folder: Path, file: Path, mtmd: Path) -> Iterator[tuple[str, Any, Any]]:
    images = Images(folder, [str(file)], False)
    size = images.processor.size["height"], images.processor.size["width"]
    decoded = cv2.imread(str(file))[..., ::-1].copy()
    yield "OpenCV's decoder", images, images.processor(decoded)["pixel_values"]
    by_stb = _decoded_by_stb(mtmd, file, decoded.shape)
    yield "stb_image's decoder", images, images.processor(by_stb)["pixel_values"]
    for kind in (torch.uint8, torch.float32):
        planes = torch.from_numpy(decoded).permute(2, 0, 1)[None].to(kind)
        resized = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)
        pixels = (resized.float() / 255 - 0.5) / 0.5
        yield f"PyTorch's resize in {kind}", images, pixels
    yield "the same, rounded to bf16", images, pixels.bfloat16().float()


def _of_clips(folder: Path, file: Path) -> Iterator[tuple[str, Any, Any]]:
    clips = Clips(folder, [str(file)], False)
    samples, rate = soundfile.read(file)
    shared = gcd(rate, clips.rate)
    ways = {
        "soxr at its medium quality": soxr.resample(samples, rate, clips.rate, "MQ"),
        "SciPy's polyphase filter": scipy.signal.resample_poly(
            samples, clips.rate // shared, rate // shared
        ),
        "SciPy's Fourier method": scipy.signal.resample(samples, len(samples) * clips.rate // rate),
    }
    for name, clip in ways.items() if rate != clips.rate else [("no resampling", samples)]:
        features = clips.extractor(clip, sampling_rate=clips.rate)["input_features"]
        yield f"{name}, in bf16", clips, torch.tensor(np.array(features)).bfloat16().float()


def main() -> None:
    vit, whisper, mtmd = map(Path, sys.argv[1:])
    worst: dict[tuple[str, str], float] = defaultdict(float)
    with tempfile.TemporaryDirectory() as scratch:
        cases = []
        for name in ("astronaut", "coffee", "chelsea", "rocket"):
            for kind in ("png", "jpg"):
                Image.fromarray(getattr(skimage.data, name)()).save(
                    file := Path(scratch, f"{name}.{kind}")
                )
                cases += [(kind, *one) for one in _of_images(vit, file, mtmd)]
        for rate in (16000, 44100, 48000):
            soundfile.write(file := Path(scratch, f"{rate}.wav"), _sound(rate), rate)
            cases += [("wav", *one) for one in _of_clips(whisper, file)]
        for kind, way, medium, values in cases:
            ratio = compare(medium, np.asarray(values))["ratio"]
            worst[kind, way] = max(worst[kind, way], ratio * medium.limit)
    for (kind, way), error in worst.items():
        print(f"{kind}, {way}: {error:.3f}")


if __name__ == "__main__":
    main()
