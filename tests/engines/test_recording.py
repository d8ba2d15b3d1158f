"""A recording follows each cache and thread, knows its limits, and leaves nothing behind."""

import copy
import threading
from contextlib import ExitStack, suppress

import pytest

from tests.support.described import tiny
from tests.support.program import first, passes, place, refusal, trusted
from tests.support.transformers_runs import TOKENS, load, lockstep, torch, transformers

A, B = torch.tensor([TOKENS[:7]]), torch.tensor([TOKENS[10:17]])
ONE = torch.tensor([[9]])


@pytest.fixture
def model(folder):
    with torch.no_grad():
        yield load(folder)


@pytest.mark.parametrize("ending", [ValueError, KeyboardInterrupt])
def test_a_recording_that_is_cut_short_is_unfinished(model, tmp_path, ending):
    with suppress(ending), lockstep.record(model, tmp_path):
        model(A)
        raise ending
    assert "did not finish" in refusal("check", tmp_path)


def test_each_cache_is_a_sequence(model, tmp_path):
    with lockstep.record(model, tmp_path):
        caches = [transformers.DynamicCache() for _ in range(2)]
        for ids, cache in [(A, caches[0]), (B, caches[1]), (ONE, caches[0]), (ONE, caches[1])]:
            model(ids, past_key_values=cache)
        model(B, use_cache=False)
        model(ONE, past_key_values=caches[0])
    assert trusted("check", tmp_path) == ""


def test_a_copy_of_a_cache_keeps_what_the_original_then_loses(model, tmp_path):
    with lockstep.record(model, tmp_path):
        model(A, past_key_values=(cache := transformers.DynamicCache()))
        twin = copy.deepcopy(copy.deepcopy(cache))
        cache.crop(-4)
        model(B, past_key_values=cache)
        twin.batch_repeat_interleave(2)
        model(torch.tensor([[3], [4]]), past_key_values=twin)
    passes("check", tmp_path)


def test_caches_that_share_their_keys_by_mistake_diverge(model, tmp_path):
    with lockstep.record(model, tmp_path):
        caches = [transformers.DynamicCache() for _ in range(2)]
        model(A, past_key_values=caches[0])
        model(B, past_key_values=caches[1])
        caches[0].layers[1].keys = caches[1].layers[1].keys
        model(ONE, past_key_values=caches[0])
    assert place(first("check", tmp_path)) == (1, "attn_scores")


def test_recurrent_states_are_told_apart_too(tmp_path):
    subject = tiny("mamba2", tmp_path)
    model = subject.load("f32")
    with torch.no_grad(), lockstep.record(model, tmp_path / "dump"):
        results = [model(ids, use_cache=True) for ids in (A, B[:, :5])]
        for result in results:
            name = next(key for key, value in result.items() if hasattr(value, "layers"))
            model(ONE, use_cache=True, **{name: result[name]})
    passes("check", tmp_path / "dump", *subject.options)


def in_another_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()


def test_another_threads_model_is_not_recorded(model, folder, tmp_path):
    other = load(folder)
    attention = model.model.layers[1].self_attn
    for module in (attention.q_proj, attention.o_proj):
        module.register_forward_pre_hook(lambda *_: in_another_thread(lambda: other(B[:, :3])))
    with lockstep.record(model, tmp_path):
        model(A)
    passes("check", tmp_path)


def test_threads_that_generate_with_one_model(model, tmp_path):
    with lockstep.record(model, tmp_path):
        threads = [
            threading.Thread(target=model.generate, args=(ids,), kwargs={"max_new_tokens": 6})
            for ids in (A, B)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert trusted("check", tmp_path) == ""
    assert passes("check", tmp_path)["run"]["rows"] == 2 * (7 + 5)


def test_recordings_that_overlap_leave_nothing_patched(model, folder, tmp_path):
    other = load(folder)
    owners = [transformers.models.llama.modeling_llama, torch.nn.functional, model, other]
    owners += transformers.DynamicCache.__mro__[:-1]

    def functions():
        return [{key: one for key, one in vars(owner).items() if callable(one)} for owner in owners]

    before = functions()
    recordings = [ExitStack(), ExitStack()]
    for index, one in enumerate((model, other)):
        recordings[index].enter_context(lockstep.record(one, tmp_path / str(index)))
        one.generate(A, max_new_tokens=2)
    recordings[0].close()
    other.generate(B, max_new_tokens=2)
    recordings[1].close()
    assert functions() == before
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())
    assert [passes("check", tmp_path / name)["coverage"]["missing"] for name in "01"] == [[], []]


def test_the_lookups_after_given_embeddings_are_judged(model, tmp_path):
    given = model.get_input_embeddings()(A) + 0.1

    def generated(name):
        with lockstep.record(model, tmp_path / name):
            model.generate(inputs_embeds=given, max_new_tokens=3, repetition_penalty=1.5)
        return tmp_path / name

    assert trusted("check", generated("right")) == "given embeddings"
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: 8 * rows)
    finding = first("check", generated("wrong"))
    assert (finding["site"], finding["step"], finding["cause"]) == ("embed", 1, "embed-scale")


def test_a_mask_of_the_callers_own(model, tmp_path):
    def recorded(name, visible):
        with lockstep.record(model, tmp_path / name):
            model(A, attention_mask=torch.where(visible, 0, -1e30)[None, None])
        return tmp_path / name

    causal = torch.ones(7, 7, dtype=torch.bool).tril()
    passes("check", recorded("causal", causal))
    causal[2:5, 2:5] = True
    assert "attention_mask that is not causal" in refusal("check", recorded("prefix", causal))


def test_token_types_that_change_the_result(tmp_path):
    subject = tiny("gpt2", tmp_path)
    with lockstep.record(model := subject.load(), tmp_path / "dump"):
        model(A, token_type_ids=torch.zeros_like(A))
    assert not passes("check", tmp_path / "dump")["coverage"]["of_tokens"]


def test_an_encoder_is_judged_by_its_calls(tmp_path):
    config = transformers.BertConfig(
        vocab_size=320,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=48,
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    model = transformers.BertForMaskedLM.from_pretrained(tmp_path / "bert")
    with lockstep.record(model, tmp_path / "dump"):
        model(A)
    assert not passes("check", tmp_path / "dump")["coverage"]["of_tokens"]


def test_python_warns_of_what_is_trusted(model, tmp_path, recwarn):
    with lockstep.record(model, tmp_path):
        model(A)
    recwarn.clear()
    lockstep.assert_agrees(tmp_path)
    assert not recwarn
    with pytest.warns(lockstep.TakenOnTrust, match="the logits") as caught:
        lockstep.assert_agrees(tmp_path, None, "--sites", "layer_out")
    assert caught[0].filename == __file__
