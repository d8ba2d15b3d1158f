"""PyTorch models that are compiled, or that are not transformers'."""

import pytest

from tests.support.program import first, make_model, passes, place
from tests.support.transformers_runs import TOKENS, load, lockstep, torch, transformers

IDS = torch.tensor([TOKENS[:12]])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("torch") / "model", "--type", "bf16", "--layers", 3)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Plain(torch.nn.Module):
    """It keeps its own cache, and does not show that it is of transformers."""

    def __init__(self, source):
        super().__init__()
        self.inner, self.cache = load(source, torch.bfloat16), transformers.DynamicCache()

    def forward(self, idx, start_pos=0):
        if extra := self.cache.get_seq_length() - start_pos:
            self.cache.crop(-extra)
        return self.inner(idx, cache=self.cache).logits, None


def test_any_module(source, tmp_path):
    def recorded(model, name):
        with lockstep.record(model, tmp_path / name, source=source):
            for start, end in ((0, 9), (9, 12), (10, 11)):
                model(IDS[:, start:end], start)
        return tmp_path / name

    assert passes("check", recorded(Plain(source), "right"))["coverage"]["rows"] == 13
    model = Plain(source)
    model.inner.model.layers[1].self_attn.o_proj.weight *= 1.15
    finding = first("check", recorded(model, "wrong"))
    assert place(finding) == (1, "o_proj")
    assert finding["tensor"] == "inner.model.layers.1.self_attn.o_proj"


def test_what_it_cannot_take(source, tmp_path):
    with pytest.raises(TypeError, match="not a function"):
        lockstep.record(lambda ids: ids, tmp_path).__enter__()


def spoiling_compiler(model):
    """Its graphs have a wrong product in layer 1, which the eager model has not."""
    weight = model.model.layers[1].mlp.down_proj.weight

    def backend(graph, _examples):
        return lambda *inputs: graph(*(1.15 * one if one is weight else one for one in inputs))

    return backend


def compile_forward(model, **how):
    model.forward = torch.compile(model.forward, **how)
    return model


def compile_in_place(model, **how):
    model.compile(**how)
    return model


def compile_layers(model, **how):
    for layer in model.model.layers:
        layer.compile(**how)
    return model


@pytest.mark.parametrize(
    "compile_it", [torch.compile, compile_forward, compile_in_place, compile_layers]
)
def test_a_compiled_model_is_recorded_as_it_runs(source, tmp_path, compile_it):
    model = load(source, attention="sdpa")
    compiled = compile_it(model, backend=spoiling_compiler(model), fullgraph=True)
    before = compiled(IDS, use_cache=False).logits
    with lockstep.record(compiled, tmp_path):
        during = compiled(IDS, use_cache=False).logits
    assert torch.equal(before, during)
    assert torch.equal(before, compiled(IDS, use_cache=False).logits)
    assert place(first("check", tmp_path)) == (1, "layer_out")


def test_inductor_passes(source, tmp_path):
    model = torch.compile(load(source, torch.bfloat16, "sdpa"))
    with lockstep.record(model, tmp_path):
        model(IDS, use_cache=False)
    judged = [
        site["site"] for site in passes("check", tmp_path)["sites"] if site["status"] == "agrees"
    ]
    assert judged == ["embed", *["layer_out"] * 3, "logits"]


def test_generate_that_compiles_its_decode(source, tmp_path):
    model = load(source, attention="sdpa")
    how = transformers.CompileConfig(backend=spoiling_compiler(model), mode=None)
    how._compile_all_devices = True
    options = {"max_new_tokens": 4, "cache_implementation": "static", "compile_config": how}
    with pytest.raises(ValueError, match="compiled=True"), lockstep.record(model, tmp_path / "a"):
        model.generate(IDS, **options)
    with lockstep.record(model, tmp_path / "b", compiled=True):
        model.generate(IDS, **options)
    finding = first("check", tmp_path / "b")
    assert (place(finding), finding["position"]) == ((1, "layer_out"), 12)


def test_a_model_inside_a_compiled_function_is_not_run_eagerly_instead(source, tmp_path):
    model = load(source)
    with pytest.raises(ValueError, match="being compiled"), lockstep.record(model, tmp_path):
        torch.compile(lambda ids: model(ids).logits, backend="eager")(IDS)
