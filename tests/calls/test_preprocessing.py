"""--image and --audio, with ports' usual mistakes made by other code than Lockstep's."""

import numpy as np
import pytest

from tests.support.media import cached, picture, sound
from tests.support.program import first, passes, refusal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
Image = pytest.importorskip("PIL.Image")

import lockstep  # noqa: E402
from lockstep.calls.audio import Clips  # noqa: E402
from lockstep.calls.images import Images  # noqa: E402
from lockstep.calls.preprocessing import compare  # noqa: E402
from scripts import tiny_towers  # noqa: E402

F = torch.nn.functional


def by_hand(image, size=(224, 224), mean=0.5, deviation=0.5, **resizing):
    planes = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    planes = F.interpolate(planes, size, **{"mode": "bilinear", "antialias": True} | resizing)
    return (
        (planes / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(deviation).view(-1, 1, 1)
    ).numpy()


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """As a phone saves it: on its side, with a tag that says so."""
    file, exif = tmp_path_factory.mktemp("photo") / "my photo.jpg", Image.Exif()
    exif[0x0112] = 6
    picture().save(file, exif=exif)
    return file


def upright(photo):
    return Image.open(photo).rotate(-90, expand=True)


IMAGENET = {"mean": [0.485, 0.456, 0.406], "deviation": [0.229, 0.224, 0.225]}
WRONG_PIXELS = {
    "ignores the EXIF rotation": lambda photo: by_hand(Image.open(photo)),
    "order BGR": lambda photo: by_hand(upright(photo))[:, ::-1],
    "mean 0.485, 0.456, 0.406 and the deviation 0.229, 0.224, 0.225": lambda photo: by_hand(
        upright(photo), **IMAGENET
    ),
    "mean 0, 0, 0 and the deviation 1, 1, 1": lambda photo: by_hand(
        upright(photo), mean=0, deviation=1
    ),
    "with the bicubic filter": lambda photo: by_hand(upright(photo), mode="bicubic"),
    "a bilinear filter and no antialiasing": lambda photo: by_hand(upright(photo), antialias=False),
    "crops the image to a square": lambda photo: by_hand(upright(photo).crop((0, 80, 480, 560))),
    "channels come last": lambda photo: (
        by_hand(upright(photo)).transpose(0, 2, 3, 1).reshape(1, 3, 224, 224)
    ),
    "flip top bottom": lambda photo: by_hand(upright(photo))[:, :, ::-1],
}


def compared_with_vit(photo, actual):
    return compare(Images(cached("google/vit-base-patch16-224"), [photo], False), actual)


def test_another_library_in_bf16_is_within_the_limit(photo):
    actual = torch.from_numpy(by_hand(upright(photo))).bfloat16().float().numpy()
    assert compared_with_vit(photo, actual)["ratio"] < 0.5


@pytest.mark.parametrize("words", WRONG_PIXELS)
def test_a_fault_in_pixels_is_named(photo, words):
    found = compared_with_vit(photo, WRONG_PIXELS[words](photo))
    assert found["ratio"] > 1 and words in found["fault"], found


def test_an_unknown_fault_gets_no_name(photo):
    for actual in (
        by_hand(picture(seed=1)),
        by_hand(upright(photo), (256, 256)),
        np.full((1, 3, 224, 224), np.nan),
    ):
        found = compared_with_vit(photo, actual)
        assert found["ratio"] > 1 and found["fault"] == ""


def test_tiles(photo):
    folder = cached("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    tiles, whole = (
        processor([upright(photo)], do_image_splitting=splits, return_tensors="np")["pixel_values"]
        for splits in (True, False)
    )
    found = compare(Images(folder, [photo], False), whole)
    assert found["ratio"] < 0.5 and found["option"] == "do_image_splitting=False"
    assert "another order" in compare(Images(folder, [photo], False), np.roll(tiles, 1, 1))["fault"]


def log_mel(samples, scale="slaney", pads_samples=True):
    """As Whisper's paper has it."""
    samples = np.pad(samples, (0, 480000 - len(samples))) if pads_samples else samples
    spectra = torch.stft(
        torch.tensor(samples).float(), 400, 160, window=torch.hann_window(400), return_complex=True
    )
    filters = transformers.audio_utils.mel_filter_bank(201, 80, 0, 8000, 16000, "slaney", scale)
    levels = np.log10(np.maximum(filters.T @ spectra[:, :-1].abs().square().numpy(), 1e-10))
    levels = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return np.pad(levels, [(0, 0), (0, 3000 - levels.shape[1])])[None]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    file = tmp_path_factory.mktemp("sound") / "in stereo.wav"
    soundfile.write(file, sound(44100), 44100)
    return file


def resampled(samples):
    return pytest.importorskip("scipy.signal").resample_poly(samples, 160, 441)


WRONG_FEATURES = {
    "samples at 44100 Hz": lambda both: log_mel(both.mean(1)),
    "htk mel scale": lambda both: log_mel(resampled(both.mean(1)), "htk"),
    "pads the features with zeros": lambda both: log_mel(
        resampled(both.mean(1)), pads_samples=False
    ),
    "only the first channel": lambda both: log_mel(resampled(both[:, 0])),
    "by 32768": lambda both: log_mel(resampled(both.mean(1)) * 32768),
}


def compared_with_whisper(recording, make):
    return compare(
        Clips(cached("openai/whisper-tiny"), [recording], False), make(soundfile.read(recording)[0])
    )


def test_another_resampler_is_within_the_limit(recording):
    assert (
        compared_with_whisper(recording, lambda both: log_mel(resampled(both.mean(1))))["ratio"] < 1
    )


@pytest.mark.parametrize("words", WRONG_FEATURES)
def test_a_fault_in_features_is_named(recording, words):
    found = compared_with_whisper(recording, WRONG_FEATURES[words])
    assert found["ratio"] > 1 and words in found["fault"], found


def test_check_takes_the_files(photo, tmp_path):
    folder = tiny_towers.save("vit", tmp_path / "model")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    model, right = tiny_towers.load(folder, torch.float32), by_hand(upright(photo), (32, 32))
    for name, values in (("right", right), ("wrong", right[:, ::-1].copy())):
        with torch.no_grad(), lockstep.record(model, tmp_path / name):
            model(torch.from_numpy(values))
    trust = "the preprocessing of images"
    assert trust in passes("check", tmp_path / "wrong")["coverage"]["trusted"]
    assert trust not in passes("check", tmp_path / "right", "--image", photo)["coverage"]["trusted"]
    finding = first("check", tmp_path / "wrong", "--image", photo)
    assert (finding["site"], finding["cause"]) == ("pixel_values", "preprocessing-differs")
    assert "BGR" in finding["diagnosis"]["summary"]
    before = photo.read_bytes()
    refusal("check", tmp_path / "right", "--image", photo, "--json", photo)
    assert photo.read_bytes() == before
