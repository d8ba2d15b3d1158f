"""Several sequences at once, as transformers runs them."""

import pytest

from tests.support.described import tiny
from tests.support.program import first, listed, output, passes, place, refusal, trusted
from tests.support.transformers_runs import TOKENS, load, lockstep, torch, transformers

PROMPTS = [TOKENS[start : start + size] for start, size in [(0, 9), (5, 14), (20, 3), (30, 11)]]


def padded(prompts, side="left"):
    width = max(map(len, prompts))

    def pad(values):
        padding = [0] * (width - len(values))
        return padding + values if side == "left" else values + padding

    return {
        "input_ids": torch.tensor([pad(one) for one in prompts]),
        "attention_mask": torch.tensor([pad([1] * len(one)) for one in prompts]),
    }


def generated(model, dump, prompts=PROMPTS, **settings):
    torch.manual_seed(0)
    with lockstep.record(model, dump):
        model.generate(**padded(prompts), **{"max_new_tokens": 5, "pad_token_id": 0} | settings)
    return dump


def with_prompts(tmp_path, prompts):
    file = tmp_path / "prompts.txt"
    file.write_text("\ufeff" + "\r\n".join(map(listed, prompts)) + "\r\n\r\n", newline="")
    return "--prompts-file", file


def test_a_padded_batch_is_held_to_its_prompts(folder, tmp_path):
    dump = generated(load(folder), tmp_path / "dump")
    verdict = passes("check", dump, *with_prompts(tmp_path, PROMPTS))
    assert verdict["coverage"]["rows"] == sum(map(len, PROMPTS)) + 4 * len(PROMPTS)
    other = [*PROMPTS[:2], [PROMPTS[2][0], 7, 7], PROMPTS[3]]
    finding = first("check", dump, *with_prompts(tmp_path, other))
    assert (finding["site"], finding["sequence"], finding["position"]) == ("tokens", 2, 1)
    assert "4 sequences for 3 prompts" in refusal(
        "check", dump, *with_prompts(tmp_path, PROMPTS[:3])
    )


def test_padding_on_the_right(folder, tmp_path):
    model = load(folder)
    with torch.no_grad(), lockstep.record(model, tmp_path):
        model(**padded(PROMPTS, "right"))
    assert passes("check", tmp_path)["coverage"]["rows"] == sum(map(len, PROMPTS))


def test_the_pattern_names_the_sequences_that_see_their_padding(folder, tmp_path):
    model = load(folder)
    model.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": None}), with_kwargs=True
    )
    finding = first("check", generated(model, tmp_path, max_new_tokens=1))
    assert (place(finding), finding["pattern"]["sequences"]) == ((0, "attn_context"), [0, 2, 3])


@pytest.mark.parametrize("is_isolated", [True, False])
def test_packed_rows(folder, tmp_path, is_isolated):
    model = load(folder)
    positions = torch.cat([torch.arange(len(one)) for one in PROMPTS])[None]
    with torch.no_grad(), lockstep.record(model, tmp_path):
        # With a cache, transformers lets each sequence see those before it.
        model(
            torch.tensor([[token for one in PROMPTS for token in one]]),
            position_ids=positions,
            use_cache=not is_isolated,
        )
    if is_isolated:
        passes("check", tmp_path)
    else:
        assert first("check", tmp_path)["pattern"]["sequences"] == [1, 2, 3]


def test_beams_and_a_cache_that_does_not_follow_them(folder, tmp_path, monkeypatch):
    model = load(folder)
    dump = generated(model, tmp_path / "right", PROMPTS[:2], num_beams=3)
    assert list(dump.glob("step*/fork.npy"))
    assert trusted("check", dump) == "the sampler (beam_search)"
    output("export", dump, "-o", tmp_path / "trace.h5")
    output("export", tmp_path / "trace.h5", "-o", tmp_path / "again")
    passes("check", tmp_path / "again")

    monkeypatch.setattr(transformers.DynamicCache, "reorder_cache", lambda *_: None)
    wrong = generated(model, tmp_path / "wrong", PROMPTS[:2], num_beams=3)
    assert place(first("check", wrong)) == (0, "attn_context")


def test_sequences_share_a_prefix_and_leave(folder, tmp_path):
    model, cache = load(folder), transformers.DynamicCache()
    with torch.no_grad(), lockstep.record(model, tmp_path / "dump"):
        model(torch.tensor([TOKENS[:8]]), past_key_values=cache)
        cache.batch_repeat_interleave(3)
        model(torch.tensor([[1, 2], [3, 4], [5, 6]]), past_key_values=cache)
        cache.batch_select_indices(torch.tensor([2, 0]))
        model(torch.tensor([[7], [8]]), past_key_values=cache)
    prompts = [TOKENS[:8] + more for more in ([1, 2, 8], [3, 4], [5, 6, 7])]
    assert (
        passes("check", tmp_path / "dump", *with_prompts(tmp_path, prompts))["coverage"]["rows"]
        == 16
    )


def test_drafts_that_are_rejected(folder, tmp_path):
    prompt = [*TOKENS[:6], *TOKENS[:6], TOKENS[0]]
    dump = generated(load(folder), tmp_path, [prompt], prompt_lookup_num_tokens=3)
    assert list(dump.glob("step*/rewind.npy"))
    passes("check", dump)


def test_embeddings_are_taken_on_trust(folder, tmp_path):
    model = load(folder)
    embeddings = torch.randn(2, 7, model.config.hidden_size)

    def recorded(name):
        with torch.no_grad(), lockstep.record(model, tmp_path / name):
            model(inputs_embeds=embeddings)
        return tmp_path / name

    assert trusted("check", recorded("right")) == "given embeddings"
    model.model.layers[0].input_layernorm.weight.data *= 1.01
    assert place(first("check", recorded("wrong"))) == (0, "attn_norm")


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_a_described_model(architecture, tmp_path):
    subject = tiny(architecture, tmp_path)
    model = subject.load()
    passes("check", generated(model, tmp_path / "right", num_beams=2), *subject.options)
    next(
        one for name, one in model.named_parameters() if ".1." in name and one.ndim == 2
    ).data *= 1.2
    assert first("check", generated(model, tmp_path / "wrong"), *subject.options)["layer"] == 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}],
    ids=["greedy", "beams", "sampling"],
)
def test_smollm2_in_a_batch_of_8(smollm2, tmp_path, settings):
    prompts = [[504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575][: 3 + n] for n in range(8)]
    dump = generated(load(smollm2), tmp_path, prompts, max_new_tokens=3, **settings)
    assert passes("check", dump)["coverage"]["missing"] == []
