import pytest

from tests.support.described import tiny, tiny_models
from tests.support.program import first, passes, place
from tests.support.transformers_runs import lockstep

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

from scripts import tiny_mlx  # noqa: E402


@pytest.mark.parametrize(
    ("kind", "precision"), [("gemma4_text", "bf16"), ("deepseek_v3", "f32"), ("qwen3_next", "f32")]
)
def test_an_architecture_passes(kind, precision, tmp_path):
    subject = tiny(kind, tmp_path)
    dump = tiny_mlx.record_cached(tiny_mlx.load(subject.folder, precision), tmp_path / "dump")
    verdict = passes("check", dump, *subject.options)
    judged = {place(site) for site in verdict["sites"] if site["status"] == "agrees"}
    assert {(layer, "layer_out") for layer in range(tiny_models.LAYERS)} < judged


def test_starcoder2_lacks_its_window(tmp_path):
    subject = tiny("starcoder2", tmp_path)
    dump = tiny_mlx.record_cached(tiny_mlx.load(subject.folder), tmp_path / "dump")
    finding = first("check", dump, *subject.options)
    assert (finding["layer"], finding["position"], finding["cause"]) == (0, 11, "window-ignored")


def test_smollm2_passes_and_a_fault_is_placed(smollm2, tmp_path):
    model, tokenizer = mlx_lm.load(str(smollm2))

    def recorded(name):
        with lockstep.record(model, tmp_path / name, source=smollm2):
            mlx_lm.generate(model, tokenizer, "The capital of France is a city that", max_tokens=2)
        return tmp_path / name

    assert passes("check", recorded("right"))["numerics"]["precision"] == "bf16"
    model.layers[7].mlp.up_proj.weight *= 1.15
    finding = first("check", recorded("wrong"))
    assert (place(finding), finding["tensor"]) == ((7, "ffn_up"), "model.layers.7.mlp.up_proj")
    assert type(model.layers[7].mlp.up_proj) is pytest.importorskip("mlx.nn").Linear


def test_a_compiled_model_shows_its_logits(tmp_path):
    subject = tiny("olmo2", tmp_path)
    model, ids = tiny_mlx.load(subject.folder, "f32"), mx.array([tiny_models.TOKENS])
    with pytest.raises(ValueError, match="being compiled"), lockstep.record(model, tmp_path / "a"):
        mx.compile(model)(ids)

    class Compiled(pytest.importorskip("mlx.nn").Module):
        def __init__(self):
            super().__init__()
            self.inner, self.function = model, mx.compile(model)

        def __call__(self, ids):
            return self.function(ids)

    outer = Compiled()
    with lockstep.record(outer, tmp_path / "b"):
        outer(ids)
    assert passes("check", tmp_path / "b", *subject.options)["coverage"]["judged"] == 1
