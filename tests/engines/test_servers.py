"""Neither vLLM nor SGLang runs without a GPU, so these stand in for what their source does."""

import itertools
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.program import first, make_model, passes, place
from tests.support.transformers_runs import lockstep, torch

from lockstep.recorders.torch_taps import tap_modules  # isort: skip
from lockstep.recorders.vllm_worker import WorkerExtension  # isort: skip
from tests.support.served_llama import ServedLlama, batches  # isort: skip


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("served") / "model", "--type", "bf16")


class Worker(WorkerExtension):
    device = "cpu"

    def __init__(self, source, model, eager=True, prefix_caching=False, world_size=1):
        self.get_model = lambda: model
        self.model_runner = SimpleNamespace(prepare_inputs=self.padded)
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(model=str(source), enforce_eager=eager),
            cache_config=SimpleNamespace(enable_prefix_caching=prefix_caching),
            parallel_config=SimpleNamespace(world_size=world_size),
        )

    @staticmethod
    def padded(batch):
        batch.input_ids, batch.positions = (
            torch.nn.functional.pad(one, (0, 2)) for one in (batch.input_ids, batch.positions)
        )
        return SimpleNamespace(
            **vars(batch),
            num_reqs=len(batch.req_ids),
            num_tokens_after_padding=len(batch.input_ids),
            num_draft_tokens=0,
            query_start_loc_np=np.array([0, *batch.ends.tolist(), 0]),
            logits_indices=batch.ends - 1,
        )


def under_vllm(source, model, home, **settings):
    worker = Worker(source, model, **settings)
    worker.lockstep_start(str(home / "dump"))
    for batch in map(worker.model_runner.prepare_inputs, batches()):
        hidden = model(batch.input_ids, batch.positions, batch.requests)
        model.compute_logits(hidden[batch.logits_indices]).zero_()
    worker.lockstep_stop()
    assert "compute_logits" not in vars(model)
    return home / "dump"


def dump_as_sglang(model, folder, skipped_steps=()):
    folder.mkdir(parents=True)
    numbers = itertools.count(1)
    for step, batch in enumerate(batches()):

        def save(name, value, step=step):
            tags = f"step={step}___rank=0___dump_index={next(numbers)}___name={name}"
            if step not in skipped_steps:
                torch.save(
                    {"value": value, "meta": {}}, folder / f"{tags}___recompute_status=disabled.pt"
                )

        for name in ("input_ids", "positions", "seq_lens"):
            save(name, getattr(batch, name))
        save("req_pool_indices", torch.tensor(["abc".index(key) % 2 for key in batch.req_ids]))
        with ExitStack() as undo:
            tap_modules(model, lambda name, x: save(f"non_intrusive__model.{name}", x), undo)
            hidden = model(batch.input_ids, batch.positions, batch.requests)
        logits = model.compute_logits(hidden[batch.ends - 1]).float()
        save("non_intrusive__output.next_token_logits", logits)
    return folder.parent


def under_sglang(source, model, home):
    dumped = dump_as_sglang(model, home / "dumper" / "dump_1")
    return lockstep.from_sglang(dumped, home / "dump", source)


@pytest.mark.parametrize("run", [under_vllm, under_sglang])
def test_a_server_passes_and_its_fault_is_placed(source, tmp_path, run):
    verdict = passes("check", run(source, ServedLlama(source), tmp_path / "right"))
    assert (verdict["numerics"]["precision"], verdict["coverage"]["rows"]) == ("bf16", 28)
    judged = {site["site"] for site in verdict["sites"] if site["status"] == "agrees"}
    assert {"k_proj", "attn_residual", "ffn_up", "layer_out", "logits"} <= judged

    model = ServedLlama(source)
    model.layers[2].qkv_proj.weight[-8:] *= 1.2
    finding = first("check", run(source, model, tmp_path / "wrong"))
    assert place(finding) == (2, "v_proj")
    assert "layers.2.qkv_proj" in finding["tensor"]


def test_a_compiled_vllm_shows_its_logits(source, tmp_path):
    dump = under_vllm(source, ServedLlama(source), tmp_path, eager=False)
    judged = [site["site"] for site in passes("check", dump)["sites"] if site["status"] == "agrees"]
    assert judged == ["logits"]


def test_what_vllm_must_not_do(source, tmp_path):
    for settings, message in (
        ({"prefix_caching": True}, "prefix"),
        ({"world_size": 2}, "one device"),
    ):
        with pytest.raises(ValueError, match=message):
            under_vllm(source, ServedLlama(source), tmp_path, **settings)
    worker = Worker(source, None)
    worker.model_runner = object()
    with pytest.raises(ValueError, match="does not know this vLLM"):
        worker.lockstep_start(str(tmp_path))


def test_what_sglang_left_out(source, tmp_path):
    dumped = dump_as_sglang(ServedLlama(source), tmp_path / "a" / "run", skipped_steps=[1])
    with pytest.raises(ValueError, match="--disable-cuda-graph"):
        lockstep.from_sglang(dumped, tmp_path / "b")
    for file in dumped.rglob("*non_intrusive*"):
        file.unlink()
    with pytest.raises(ValueError, match="DUMPER_NON_INTRUSIVE_MODE=all"):
        lockstep.from_sglang(dumped, tmp_path / "c")
    with pytest.raises(ValueError, match="just one run"):
        lockstep.from_sglang(tmp_path / "b", tmp_path / "d")
