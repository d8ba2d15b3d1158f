"""A wrong site's error over an image's patches, and along a clip's frames."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import lockstep  # noqa: E402
from scripts import tiny_towers  # noqa: E402


@pytest.fixture
def page_with_a_wrong_row(visit, tmp_path):
    def open_page(kind, path, row):
        model = tiny_towers.load(tiny_towers.save(kind, tmp_path / "model"), torch.float32)
        model.get_submodule(path).register_forward_hook(
            lambda _, __, y: y * (1 + (torch.arange(y.shape[1]) == row)[:, None])
        )
        with torch.no_grad(), lockstep.record(model, tmp_path / "dump"):
            tiny_towers.runner_of(model)()
        return visit("check", tmp_path / "dump")

    return open_page


def test_patches_lie_as_in_the_image(page_with_a_wrong_row):
    find = page_with_a_wrong_row("vit", "layers.1.mlp.fc2", 1 + 2 * 4 + 3)  # after a class token
    assert find(".patches canvas")[0].get_attribute("width") == "4"
    assert "top: 50%; left: 75%" in find(".patches .cursor")[0].get_attribute("style")
    assert find(".readout")[0].text.startswith("patch 12: up to")


def test_frames_lie_in_one_line(page_with_a_wrong_row):
    find = page_with_a_wrong_row("whisper", "model.encoder.layers.1.fc2", 9)
    assert find(".detail canvas")[0].get_attribute("width") == "16"
    assert find(".readout")[0].text.startswith("frame 9: up to")
