"""Audio files as a model's processor takes them, and as ports often do instead."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers

from lockstep.calls.preprocessing import Variant
from lockstep.describing.views import CannotDescribe

_USUAL_RATES = (8000, 16000, 22050, 24000, 44100, 48000)


class Clips:
    unit = "of their deviation"

    def __init__(self, folder: Path, paths: list[str], trusted: bool) -> None:
        import soundfile

        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(
            folder, trust_remote_code=trusted
        )
        self.rate = self.extractor.sampling_rate
        try:
            self.stored = [soundfile.read(path, dtype="float32", always_2d=True) for path in paths]
        except soundfile.SoundFileError as error:
            raise CannotDescribe(f"--audio: {error}") from None
        # docs/beyond-text.md gives how far correct libraries are apart.
        self.limit = 0.01 if all(rate == self.rate for _, rate in self.stored) else 0.1

    def _clips(self, rate: int, channels: slice = slice(None)) -> list[Any]:
        import soxr

        return [
            soxr.resample(samples[:, channels].mean(1), own, rate) for samples, own in self.stored
        ]

    def _features(self, clips: list[Any] | None = None, **options: Any) -> Any:
        clips = clips or self._clips(self.rate)
        options = (
            {"padding": True} if len(clips) > 1 and not hasattr(self.extractor, "n_samples") else {}
        ) | options
        found = self.extractor(clips, sampling_rate=self.rate, return_tensors="np", **options)
        return np.asarray(found[self.extractor.model_input_names[0]], np.float32)

    def allowed(self) -> Iterator[Variant]:
        yield "", self._features
        yield "padding='longest'", partial(self._features, padding="longest", truncation=False)

    def errors(self, due: Any, actual: Any) -> Any:
        """A short clip is mostly padding, which must not thin its errors out."""
        is_padding = (
            (due == due[..., -1:]) & (np.abs(actual - due) <= np.abs(due) / 128)
            if due.ndim > 2
            else np.zeros(due.shape, bool)
        )
        signal = due[~is_padding] if not is_padding.all() else due
        # Features lie far from 0, so in bf16 their rounding alone would pass the limit.
        past_rounding = np.maximum(np.abs(actual - due) - np.abs(due) / 256, 0)
        return past_rounding / max(signal.std(), 1e-3) * np.sqrt(due.size / signal.size)

    def _with_filters(self, scale: str, norm: str | None) -> Any:
        bins, bands = self.extractor.mel_filters.shape
        make = transformers.audio_utils.mel_filter_bank
        with patch.object(
            self.extractor,
            "mel_filters",
            make(bins, bands, 0, self.rate / 2, self.rate, norm, scale),
        ):
            return self._features()

    def _padded_afterwards(self, due: Any) -> Any:
        short = self._features(padding="longest")
        return np.pad(
            short, [(0, size - own) for size, own in zip(due.shape, short.shape, strict=True)]
        )

    def faults(self, due: Any, actual: Any) -> Iterator[Variant]:
        for rate in sorted({*_USUAL_RATES, *(own for _, own in self.stored)} - {self.rate}):
            yield (
                f"it takes samples at {rate} Hz, where the model takes {self.rate} Hz",
                partial(self._features, self._clips(rate)),
            )
        yield (
            "it takes only the first channel",
            partial(self._features, self._clips(self.rate, slice(1))),
        )
        yield (
            "it does not divide 16-bit samples by 32768",
            partial(self._features, [one * 32768 for one in self._clips(self.rate)]),
        )
        yield (
            "it pads the features with zeros, and not the samples",
            partial(self._padded_afterwards, due),
        )
        yield "it does not normalise the samples", partial(self._features, do_normalize=False)
        for scale in ("slaney", "htk", "kaldi") if hasattr(self.extractor, "mel_filters") else ():
            for norm in ("slaney", None):
                words = f"its filters are on the {scale} mel scale, " + (
                    "each of area 1" if norm else "each of height 1"
                )
                yield words, partial(self._with_filters, scale, norm)
