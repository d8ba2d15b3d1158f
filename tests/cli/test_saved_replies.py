"""`check FILE.jsonl`, on replies of an engine that shares no code with Lockstep."""

import json
import math

import numpy as np
import pytest

from tests.support.numpy_llama import Llama, to_bf16
from tests.support.program import first, judge, make_model, output, passes, refusal, run

PROMPTS = ([1, 300, 40, 7, 280, 99], [1, 17, 260, 33, 301, 5, 78, 120, 8])


def replies_of(folder, count=40, top=20, **faults):
    model = Llama(folder, **faults)
    return [model.reply(prompt, count, seed, top) for seed, prompt in enumerate(PROMPTS)]


@pytest.fixture
def saved(folder, tmp_path):
    """Writes lines or bytes, and returns the command that checks them."""

    def save(lines, model=folder):
        text = lines if isinstance(lines, bytes) else as_bytes(lines)
        (tmp_path / "replies.jsonl").write_bytes(text)
        return "check", tmp_path / "replies.jsonl", "--model", model

    return save


def as_bytes(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@pytest.fixture(scope="module")
def right(folder):
    return replies_of(folder)


def mapped(lines, change):
    return [
        line
        | {"logprobs": [change(one) for one in line["logprobs"]]}
        | {"top_logprobs": [{k: change(v) for k, v in top.items()} for top in line["top_logprobs"]]}
        for line in lines
    ]


@pytest.mark.parametrize("top", [20, 2, 0])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_correct_engine_passes_and_its_gap_is_rounding(folder, saved, top, bf16):
    command = *saved(replies_of(folder, top=top, bf16=bf16)), *["--precision", "bf16"] * bf16
    verdict = passes(*command)
    assert (verdict["method"], verdict["coverage"]["trusted"]) == ("replies", ["the sampler"])
    drift = verdict["drift"]["logits"]
    assert drift["rows"] == 80
    assert (drift["top1_agreement"] is None) == (top == 0)
    assert 0 <= drift["kl_mean"] < (2 * verdict["replies"]["kl_of_rounding"] if bf16 else 1e-9)
    assert output(*command).endswith(", is rounding\n")


@pytest.mark.parametrize("top", [20, 0])
@pytest.mark.parametrize(
    ("fault", "cause", "value"),
    [
        ({"theta": 9000}, "rope-theta", 9000),
        ({"theta": 500000}, "rope-theta", 500000),
        ({"scale": 1.08}, "attn-scale", 0.27),
        ({"temperature": 0.7}, "temperature-applied", 0.7),
        ({"gelu": True}, "activation-kind", "gelu-tanh"),
        ({"window": 23}, "wrong-constant", 23),
        ({"ffn_gain": (2, 1.25)}, "wrong-constant", 1.25),
    ],
)
def test_a_fault_is_named_with_its_value(folder, saved, top, fault, cause, value):
    found = first(*saved(replies_of(folder, top=top, **fault)))
    assert (found["site"], found["cause"]) == ("logits", cause)
    close = value if isinstance(value, str) else pytest.approx(value, rel=0.01)
    assert found["diagnosis"]["parameter"]["value"] == close


def test_an_error_below_the_noise_is_found_by_its_direction(folder, saved):
    command = saved(replies_of(folder, count=100, bf16=True, temperature=0.96))
    verdict = judge(*command, "--precision", "bf16")
    failed = [one["name"] for one in verdict["replies"]["tests"] if one["error"] > one["limit"]]
    assert failed == ["temperature-applied"]
    assert "temperature-applied" in (verdict["first"]["cause"], *verdict["first"]["candidates"])


def test_a_finding_says_from_which_position_it_shows(folder, saved):
    found = first(*saved(replies_of(folder, window=23)))
    assert (found["position"], found["sequence"]) == (23, 1)


def test_the_kl_is_that_of_the_two_distributions(folder, saved):
    hot, model = Llama(folder, temperature=0.7), Llama(folder)
    line = hot.reply(PROMPTS[0], 1, top=10**6)
    q, p = (one.logprobs(PROMPTS[0], {}) for one in (hot, model))
    verdict = judge(*saved([line]))
    assert verdict["drift"]["logits"]["kl_mean"] == pytest.approx(np.exp(q) @ (q - p), rel=1e-4)
    assert "where rounding gives about" in run(*saved([line])).stdout


def test_a_stated_temperature_is_applied_and_a_wrong_one_is_named(folder, saved, right):
    hot = replies_of(folder, temperature=0.7)
    passes(*saved([hot[0] | {"temperature": 0.7}, right[1] | {"temperature": 0}]))
    found = first(*saved([line | {"temperature": 0.7} for line in right]))
    assert found["diagnosis"]["parameter"] == {
        "name": "temperature",
        "value": 1,
        "model_value": 0.7,
    }


def test_noise_is_reported_as_the_precision_that_explains_it(folder, saved):
    command = saved(replies_of(folder, bf16=True))
    found = first(*command, "--precision", "f32")
    assert (found["cause"], found["diagnosis"]["parameter"]["value"]) == ("precision-lower", "bf16")


def test_more_coarsely_quantised_weights_are_named(folder, saved, tmp_path):
    model = Llama(folder)
    for name, weight in model.weights.items():
        if weight.ndim == 2:
            blocks = weight.reshape(-1, 32)
            step = np.abs(blocks).max(1, keepdims=True) / np.float32(127)
            levels = np.round(blocks / step) * step.astype(np.float16)
            model.weights[name] = levels.reshape(weight.shape)
    found = first(*saved([model.reply(prompt, 40) for prompt in PROMPTS]))
    assert (found["cause"], found["diagnosis"]["parameter"]["value"]) == ("other-weights", 8)
    other = first(*saved(replies_of(make_model(tmp_path / "other", "--seed", 1))))
    assert "other-weights" in (other["cause"], *other["candidates"])


def test_a_missing_adapter_is_named(saved, right, tmp_path):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": shape
        for layer in range(4)
        for side, shape in (("A", [2, 128]), ("B", [128, 2]))
    }
    header = json.dumps(
        {
            name: {"dtype": "F32", "shape": shape, "data_offsets": [1024 * i, 1024 * (i + 1)]}
            for i, (name, shape) in enumerate(shapes.items())
        }
    ).encode()
    values = np.random.default_rng(0).normal(0, 0.05, 256 * len(shapes)).astype(np.float32)
    data = len(header).to_bytes(8, "little") + header + values.tobytes()
    (tmp_path / "adapter_model.safetensors").write_bytes(data)
    found = first(*saved(right), "--adapter", tmp_path)
    assert (found["cause"], found["diagnosis"]["parameter"]["value"]) == ("adapter-scale", 0)


def test_a_likely_token_that_is_never_listed_fails(folder, saved, right):
    likeliest = int(next(iter(right[0]["top_logprobs"][3])))
    found = first(*saved(replies_of(folder, banned=likeliest)))
    assert (found["column"], found["actual"]) == (likeliest, "-inf")


@pytest.mark.parametrize("value", [math.nan, -math.inf, -20.0])
def test_one_wrong_logprob_fails(saved, right, value):
    logprobs = [*right[1]["logprobs"][:9], value, *right[1]["logprobs"][10:]]
    found = first(*saved([right[0], right[1] | {"logprobs": logprobs}]))
    assert (found["sequence"], found["position"], found["cause"]) == (2, 17, None)


def test_sees_is_the_error_that_fails(folder, saved):
    options = "--precision", "bf16"
    sees = passes(*saved(replies_of(folder, bf16=True)), *options)["coverage"]["sees"]
    for layer in range(4):
        first(*saved(replies_of(folder, bf16=True, ffn_gain=(layer, 1 + 1.5 * sees))), *options)
    passes(*saved(replies_of(folder, bf16=True, ffn_gain=(3, 1 + sees / 20))), *options)


def test_replies_that_could_show_nothing_do_not_pass(folder, saved):
    """At a huge temperature every token is as likely as any other."""
    line = Llama(folder, temperature=1e5).reply([1], 1, top=0) | {"temperature": 1e5}
    assert "too few or too noisy" in refusal(*saved([line]))


SAVED = {
    "from Windows": lambda lines: b"\xef\xbb\xbf" + as_bytes(lines).replace(b"\n", b"\r\n"),
    "blank lines and no last break": lambda lines: (
        b"\n" + as_bytes(lines).replace(b"\n", b"\n \n")[:-3]
    ),
    "other keys": lambda lines: [line | {"reward": math.nan, "precision": 3} for line in lines],
    "ids as floats": lambda lines: [
        line | {"prompt_ids": [float(one) for one in line["prompt_ids"]]} for line in lines
    ],
    "null lists": lambda lines: [
        line | {"top_logprobs": None, "temperature": None} for line in lines
    ],
    "an empty reply": lambda lines: [*lines, {"prompt_ids": [1], "output_ids": [], "logprobs": []}],
    "four decimals": lambda lines: mapped(lines, lambda value: round(value, 4)),
    "in bf16": lambda lines: mapped(lines, lambda value: to_bf16([value]).item()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_verdict(folder, saved, right, form):
    assert passes(*saved(SAVED[form](right)))["run"]["rows"] == 80
    assert first(*saved(SAVED[form](replies_of(folder, theta=2000))))["cause"] == "rope-theta"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": None}, "'logprobs' is missing"),
        ({"logprobs": [-1]}, "1 entries for 40 output ids"),
        ({"logprobs": [None] * 40}, "null where a number is needed"),
        ({"logprobs": [0.9] * 40}, "no log-probability"),
        ({"prompt_ids": []}, "the prompt has no ids"),
        ({"prompt_ids": [10**6]}, "outside the vocabulary"),
        ({"prompt_ids": [1] * 40000}, "the limit is 32768"),
        ({"output_ids": "text"}, "'output_ids'"),
        ({"top_logprobs": [{"the": -1}] * 40}, "a key in 'top_logprobs'"),
        ({"top_logprobs": [[1, 2]] * 40}, "must be an object"),
        ({"temperature": -1}, "'temperature' is -1"),
    ],
)
def test_a_bad_line_is_named_by_its_number(saved, right, change, message):
    words = refusal(*saved(as_bytes(right) + b"\n" + as_bytes([right[0] | change])))
    assert "line 4: " in words
    assert message in words


def test_a_file_of_another_kind_is_refused(saved, right):
    assert "line 2: damaged or truncated" in refusal(*saved(as_bytes(right)[:-30]))
    assert "not UTF-8" in refusal(*saved(as_bytes(right).decode().encode("utf-16")))
    assert "no reply" in refusal(*saved(b""))
    for whole in (right, right[0]):
        assert "a line of its own" in refusal(*saved(json.dumps(whole, indent=1).encode()))
    assert "--model" in refusal(*saved(right)[:2])
    assert "do not apply" in refusal(*saved(right), "--layers", 0)


def test_a_wrong_reply_is_found_among_many(folder, saved, right):
    lines = [*right * 20, replies_of(folder, theta=9000)[0], *right * 5]
    found = first(*saved(lines))
    assert (found["sequence"], found["cause"]) == (41, "rope-theta")


def test_every_report_is_the_same_from_a_stored_verdict(folder, saved, tmp_path):
    for lines in (replies_of(folder, top=0), replies_of(folder, theta=9000)):
        for form in ("--markdown", "--junit", "--html"):
            text = run(*saved(lines), "--json", tmp_path / "v.json", form, "-").stdout
            assert "rounding" in text or form == "--junit"
            assert run("report", tmp_path / "v.json", form, "-").stdout == text
