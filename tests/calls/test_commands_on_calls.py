"""`verify --run`, gates and goldens, for models that are more than a decoder of text."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.media import picture
from tests.support.program import first, output, passes, refusal, run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
h5py = pytest.importorskip("h5py")

import lockstep  # noqa: E402
from scripts import tiny_towers  # noqa: E402

ENGINE = """
import os, sys, lockstep, torch, transformers
from PIL import Image

folder = os.environ["LOCKSTEP_MODEL"]
model = transformers.AutoModel.from_pretrained(folder)
images = [Image.open(one) for one in os.environ["LOCKSTEP_IMAGES"].splitlines()]
pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
with torch.no_grad(), lockstep.record(model, os.environ["LOCKSTEP_DUMP"]):
    model(pixels["pixel_values"].flip(1) if "bgr" in sys.argv else pixels["pixel_values"])
"""


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    home = tmp_path_factory.mktemp("vit")
    folder = tiny_towers.save("vit", home / "model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    picture().save(home / "an image.png")
    (home / "engine.py").write_text(ENGINE)
    return (
        folder,
        home / "an image.png",
        shlex.join(
            [
                "env",
                f"PYTHONPATH={Path(lockstep.__file__).parents[1]}",
                sys.executable,
                str(home / "engine.py"),
            ]
        ),
    )


def test_verify_gives_the_engine_the_image(vit):
    folder, image, engine = vit
    finding = first("verify", folder, "--run", f"{engine} bgr", "--image", image)
    assert finding["cause"] == "preprocessing-differs" and "BGR" in str(finding["diagnosis"])
    assert "need a MODEL and --run" in refusal("verify", folder, "--image", image)


def test_a_gate_takes_an_image(vit):
    folder, image, engine = vit
    (manifest := folder.with_name("lockstep.toml")).write_text(
        f"""
        [models]
        vit = "model"
        [inputs]
        photo = {{ image = "{image.name}" }}
        [engines]
        mine = "{engine}"
        [[cases]]
        models = "vit"
        inputs = "photo"
        backends = "mine"
        precisions = "f32"
        caches = "f32"
        """
    )
    assert run("gate", manifest).returncode == 0


def test_a_golden_holds_the_inputs_and_judges_without_the_model(vit, tmp_path):
    folder, image, _ = vit
    output("golden", folder, "--image", image, "-o", golden := tmp_path / "golden.h5")
    with h5py.File(golden) as file:
        pixels = torch.tensor(file["pixel_values"][:]).view(1, 3, 32, 32)

    def recorded(name, dtype, fault=1):
        model = tiny_towers.load(folder, dtype)
        model.layers[1].mlp.fc2.register_forward_hook(lambda _, __, y: y * fault)
        with torch.no_grad(), lockstep.record(model, tmp_path / name):
            model(pixels.to(dtype))
        return tmp_path / name

    assert passes("diff", golden, recorded("bf16", torch.bfloat16))["coverage"]["judged"] > 20
    finding = first("diff", golden, wrong := recorded("wrong", torch.float32, 1.02))
    assert (finding["layer"], finding["site"]) == (1, "layers.mlp.fc2")

    (step := tmp_path / "by hand" / "step0").mkdir(parents=True)
    np.save(step / "pixel_values", pixels.numpy())
    np.save(step / "last_hidden_state", np.load(wrong / "step0" / "last_hidden_state.npy"))
    assert first("diff", golden, step.parent)["site"] == "last_hidden_state"
