"""lockstep.describe: a researcher's module as the model, and ports of it."""

import copy
import json

import numpy as np
import pytest

from tests.support.program import first, output, passes, refusal, run

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

import lockstep  # noqa: E402


class Block(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal = is_causal
        self.norm, self.qkv, self.proj = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(inplace=True), nn.Linear(64, 32))

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(*qkv, is_causal=self.is_causal)
        x = x + self.proj(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 32, 4, 4)
        self.blocks = nn.ModuleList(Block(False) for _ in range(3))
        self.output = nn.Linear(32, 10)

    def forward(self, pixels, keep):
        x = self.embed(pixels).flatten(2).mT * keep[..., None]
        for block in self.blocks:
            x = block(x)
        return {"classes": self.output(x.mean(1)), "patches": x}


class Language(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.table, self.places = nn.Embedding(50, 32), nn.Embedding(64, 32)
        self.blocks = nn.ModuleList(Block(is_causal) for _ in range(3))
        self.head = nn.Linear(32, 50)

    def forward(self, ids):
        x = self.table(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def images(dtype=torch.float32):
    return torch.randn(2, 3, 16, 16).to(dtype), torch.rand(2, 16) < 0.8


def described(folder, kind, *inputs):
    torch.manual_seed(1)
    module = kind().eval()
    return module, lockstep.describe(module, folder / "model", *inputs)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return described(tmp_path_factory.mktemp("vision"), Vision, *images())


def recorded(port, folder, *calls, **options):
    with torch.no_grad(), lockstep.record(port, folder, **options):
        for inputs in calls:
            port(*inputs)
    return folder


def with_fault(module, path, dtype=torch.float32, factor=1.1):
    port = copy.deepcopy(module).to(dtype)
    port.get_submodule(path).register_forward_hook(lambda _, __, y: y * factor)
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_port_in_any_precision_passes_on_other_inputs(vision, dtype, tmp_path):
    module, model = vision
    dump = recorded(copy.deepcopy(module).to(dtype), tmp_path, images(dtype), images(dtype))
    verdict = passes("check", dump, "--model", model)
    assert verdict["coverage"]["judged"] > 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("path", ["embed", "blocks.1.norm", "blocks.2.mlp.0", "output"])
def test_a_fault_is_placed_by_module(vision, path, dtype, tmp_path):
    module, model = vision
    dump = recorded(with_fault(module, path, dtype), tmp_path, images(dtype))
    finding = first("check", dump, "--model", model)
    assert (finding["module"], finding["cause"]) == (path, "wrong-constant")


def test_a_dump_by_hand_needs_no_tokens_and_few_sites(vision, tmp_path):
    module, model = vision
    inputs, seen = images(), {}
    port = with_fault(module, "blocks.1.proj")
    for index, block in enumerate(port.blocks):
        block.register_forward_hook(lambda _, __, y, i=index: seen.update({f"blocks.{i}": y}))
    seen |= dict(zip(("input", "input1"), inputs, strict=True))
    seen |= dict(zip(("output", "output1"), port(*inputs).values(), strict=True))
    (tmp_path / "step0").mkdir()
    for name, values in seen.items():
        np.save(tmp_path / "step0" / f"{name}.npy", values.detach().numpy())
    finding = first("check", tmp_path, "--model", model)
    assert (finding["layer"], finding["module"], len(finding["index"])) == (1, "blocks.1", 3)
    (tmp_path / "step0" / "input1.npy").unlink()
    assert "lacks all or part of the input 'input1'" in refusal("check", tmp_path, "--model", model)


def test_a_port_to_mlx_with_other_names(tmp_path):
    mx, mlx = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    x = torch.randn(5, 16)
    module, model = described(
        tmp_path,
        lambda: nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 8)),
        x,
    )
    weights = [
        (f"layers.{name}", values)
        for name, values in mx.load(str(model / "model.safetensors")).items()
    ]

    def dump(name, activation):
        port = mlx.Sequential(mlx.Linear(16, 24), activation, mlx.LayerNorm(24), mlx.Linear(24, 8))
        return recorded(port.load_weights(weights), tmp_path / name, [mx.array(x.numpy())])

    passes("check", dump("right", mlx.GELU()), "--model", model)
    finding = first("check", dump("wrong", mlx.GELU("tanh")), "--model", model)
    assert (finding["module"], finding["cause"]) == ("1", "activation-kind")


def test_other_commands_take_it(vision, tmp_path):
    module, model = vision
    inputs = images()
    right = recorded(module, tmp_path / "right", inputs, source=model)
    wrong = recorded(with_fault(module, "blocks.1.norm"), tmp_path / "wrong", inputs, source=model)
    output("export", right, "-o", tmp_path / "right.h5")
    passes("check", tmp_path / "right.h5")
    assert first("diff", tmp_path / "right.h5", wrong, "--model", model)["layer"] == 1
    assert "layers/1/blocks.norm" in output("show", tmp_path / "right.h5")
    output("repro", wrong, "-o", tmp_path / "case")
    assert (
        run("check", wrong, "--json", tmp_path / "v.json", "--html", tmp_path / "v.html").returncode
        == 1
    )
    assert run("check", wrong).stdout.split("\n\n")[0] in run("report", tmp_path / "v.json").stdout
    assert "takes no tokens" in refusal(
        "trace", model, "--backend", "reference", "-o", tmp_path / "t"
    )
    copies = {one.name: f'cp -R {one}/. "$LOCKSTEP_DUMP"' for one in (right, wrong)}
    passes("verify", model, "--run", copies["right"])
    assert first("verify", model, "--run", copies["wrong"])["module"] == "blocks.1.norm"
    output("check", right, "--save-map", tmp_path / "map.json")
    for name, judge in (("right", passes), ("wrong", first)):
        (tmp_path / "gate.toml").write_text(
            f"models.mine = '{model}'\ninputs.any = {{ tokens = [0] }}\n"
            f"engines.port = '{copies[name]}'\n"
            "[[cases]]\nmodels = 'mine'\ninputs = 'any'\nbackends = 'port'\nprecisions = 'f32'\n"
            "caches = 'f32'\nmap = 'map.json'\n"
        )
        judge("gate", tmp_path / "gate.toml")


def test_a_language_model_serves_any_steps(tmp_path):
    ids = torch.randint(50, (1, 24))
    module, model = described(tmp_path, Language, ids)
    assert json.loads((model / "config.json").read_text())["takes_tokens"]
    shorter = [torch.randint(50, (2, 9))]
    port = copy.deepcopy(module).bfloat16()
    passes("check", recorded(port, tmp_path / "right", shorter), "--model", model)
    dump = recorded(with_fault(module, "blocks.1.mlp.2"), tmp_path / "wrong", shorter)
    assert first("check", dump, "--model", model)["module"] == "blocks.1.mlp.2"
    output(
        "trace",
        model,
        "--backend",
        "reference",
        "--tokens",
        "1,2,3",
        "-n",
        "4",
        "-o",
        tmp_path / "t.h5",
    )
    passes("check", tmp_path / "t.h5")


def test_an_encoder_of_ids_takes_whole_tensors(tmp_path):
    ids = torch.randint(1, 50, (2, 12))
    module, model = described(tmp_path, lambda: Language(is_causal=False), ids)
    passes("check", recorded(module, tmp_path / "right", [ids.flip(1)], source=model))
    by_token = recorded(module, tmp_path / "by token", [ids])
    assert "as `source`" in refusal("check", by_token, "--model", model)


def test_what_cannot_be_described_writes_nothing(tmp_path):
    with pytest.raises(lockstep.CouldNotJudge, match="which the reference lacks"):
        lockstep.describe(nn.Sequential(nn.Dropout()), tmp_path / "model", torch.ones(4))
    assert not any(tmp_path.iterdir())
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError):
        lockstep.describe(nn.ReLU(), tmp_path, torch.ones(4))
    assert (tmp_path / "config.json").read_text() == "mine"
