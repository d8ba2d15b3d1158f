"""Image files as a model's processor takes them, and as ports often do instead."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from lockstep.calls.preprocessing import Variant
from lockstep.describing.views import CannotDescribe

# They change how many tiles an image gives, and are chosen call by call.
_OPTIONS = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")


def _without_antialiasing(mode: str, image: Any, size: Any, *_: Any, **_named: Any) -> Any:
    """As OpenCV and most hand-written loops resize."""
    from PIL import Image

    planes = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(planes, tuple(size)[::-1], mode=mode)
    return Image.fromarray(resized[0].permute(1, 2, 0).round().clamp(0, 255).byte().numpy())


def _in_the_order_of(actual: Any, due: Any) -> Any:
    """For each of the engine's tiles, the nearest of the processor's."""
    theirs, ours = (
        torch.from_numpy(one.reshape(-1, np.prod(due.shape[-3:]))) for one in (actual, due)
    )
    nearest = torch.cdist(theirs, ours).argmin(1)
    if len(nearest.unique()) < len(ours):
        raise ValueError("they are not the same tiles")
    return ours[nearest].reshape(due.shape).numpy()


class Images:
    unit = "levels of 255"

    def __init__(self, folder: Path, paths: list[str], trusted: bool) -> None:
        from PIL import Image, ImageOps

        load = transformers.AutoImageProcessor.from_pretrained
        self.processor = load(folder, backend="pil", trust_remote_code=trusted)
        try:
            self.stored = [Image.open(path) for path in paths]
            self.upright = [ImageOps.exif_transpose(one).convert("RGB") for one in self.stored]
        except (OSError, Image.DecompressionBombError) as error:
            raise CannotDescribe(f"--image: {error}") from None
        # docs/beyond-text.md gives how far correct libraries are apart.
        self.limit = 1.5 if any(one.format in ("JPEG", "MPO") for one in self.stored) else 1.0
        self.options: dict[str, Any] = {}
        own: dict[str, Any] = {
            name: getattr(self.processor, name, None)
            for name in ("do_normalize", "do_rescale", "image_std", "rescale_factor")
        }
        self.per_level = own["rescale_factor"] if own["do_rescale"] else 1
        self.per_level /= np.mean(own["image_std"]) if own["do_normalize"] else 1

    def _pixels(self, change: Callable[[Any], Any] = lambda one: one, **options: Any) -> Any:
        images = [change(one) for one in self.upright]
        return np.asarray(
            self.processor(images, return_tensors="np", **self.options | options)["pixel_values"],
            np.float32,
        )

    def _chosen(self, **options: Any) -> Any:
        self.options = options
        return self._pixels()

    def allowed(self) -> Iterator[Variant]:
        yield "", self._pixels
        for name in _OPTIONS:
            if hasattr(self.processor, name):
                other = not getattr(self.processor, name)
                yield f"{name}={other}", partial(self._chosen, **{name: other})
        self.options = {}

    def errors(self, due: Any, actual: Any) -> Any:
        return (actual - due) / self.per_level

    def _resized_plainly(self, mode: str) -> Any:
        with patch(
            "PIL.Image.Image.resize",
            lambda *given, **named: _without_antialiasing(mode, *given, **named),
        ):
            return self._pixels()

    def _normalised_otherwise(self, actual: Any) -> Iterator[Variant]:
        from PIL import Image

        plain = partial(self._pixels, do_normalize=False, do_rescale=False)
        # An image whose levels are its channels' numbers shows where each channel goes.
        levels, channels = plain(), plain(lambda one: Image.new("RGB", one.size, (0, 1, 2))).round()
        if levels.size != actual.size or not np.isfinite(actual).all():
            return
        means, deviations, fitted = [], [], np.zeros_like(levels)
        for channel in range(3):
            own = channels == channel
            if not own.any() or np.ptp(levels[own]) == 0:
                return
            slope, offset = np.polyfit(
                levels[own].astype(float), actual.reshape(levels.shape)[own], 1
            )
            fitted[own] = slope * levels[own] + offset
            means.append(f"{round(-offset / slope / 255, 3) + 0:g}")
            deviations.append(f"{1 / slope / 255:.3g}")
        mean, deviation = ", ".join(means), ", ".join(deviations)
        yield f"it normalises with the mean {mean} and the deviation {deviation}", lambda: fitted

    def faults(self, due: Any, actual: Any) -> Iterator[Variant]:
        from PIL import Image, ImageOps

        def of_images(change: Callable[[Any], Any]) -> Callable[[], Any]:
            return partial(self._pixels, change)

        stored = {
            id(one): own.convert("RGB") for one, own in zip(self.upright, self.stored, strict=True)
        }
        yield "it ignores the EXIF rotation", of_images(lambda one: stored[id(one)])
        yield (
            "its channels are in the order BGR",
            of_images(lambda one: Image.merge("RGB", one.split()[::-1])),
        )
        for name in ("FLIP_TOP_BOTTOM", "FLIP_LEFT_RIGHT", "TRANSPOSE"):
            words = f"it turns the image ({name.lower().replace('_', ' ')})"
            yield words, of_images(lambda one, name=name: one.transpose(Image.Transpose[name]))  # type: ignore[misc]
        yield (
            "it crops the image to a square",
            of_images(lambda one: ImageOps.fit(one, (min(one.size),) * 2)),
        )
        yield (
            "it pads the image to a square",
            of_images(lambda one: ImageOps.pad(one, (max(one.size),) * 2)),
        )
        if crop := getattr(self.processor, "do_center_crop", None) and self.processor.crop_size:
            size = {"height": crop["height"], "width": crop["width"]}
            yield (
                "it resizes the image whole, with no crop",
                partial(self._pixels, do_center_crop=False, size=size),
            )
        if due.ndim > 3 and due.size == actual.size:
            yield "its channels come last", lambda: np.moveaxis(due, -3, -1).reshape(actual.shape)
            yield "its tiles or images are in another order", partial(_in_the_order_of, actual, due)
        for kind in Image.Resampling:
            yield (
                f"it resizes with the {kind.name.lower()} filter",
                partial(self._pixels, resample=kind),
            )
        for mode in ("bilinear", "bicubic", "nearest"):
            yield (
                f"it resizes with a {mode} filter and no antialiasing",
                partial(self._resized_plainly, mode),
            )
        yield from self._normalised_otherwise(actual)
