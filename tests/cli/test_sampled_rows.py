"""`--rows`, on 100 tokens in steps of 60, 39 and 1."""

import pytest

from tests.support import traces
from tests.support.program import first, judge, listed, output, passes, place, record, refusal

JOB = ("--tokens", listed((37 * index + 5) % 251 for index in range(100)), "--steps", "60,39,1")
ALWAYS = {0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 59, 60, 63, 64, 98, 99}


def sampled_positions(gguf, tmp_path, *options):
    trace = record(gguf, tmp_path / "t.h5", *JOB, "--sites", "layer_out,logits")
    with traces.editing(trace) as (arrays, _):
        arrays["logits"] *= 2
    stretches = first("check", trace, *options)["pattern"]["positions"]
    return {position for low, high in stretches for position in range(low, high + 1)}


def test_the_sample_is_seeded_and_holds_the_edges(gguf, tmp_path):
    assert sampled_positions(gguf, tmp_path, "--rows", 0) == ALWAYS
    one, same, other = (
        sampled_positions(gguf, tmp_path, "--rows", 9, "--seed", seed) for seed in (1, 1, 2)
    )
    assert one == same != other
    assert one > ALWAYS
    assert len(one) == len(ALWAYS) + 9


def test_the_verdict_says_how_much_it_covered(gguf):
    assert passes("verify", gguf, *JOB, "--rows", 5)["coverage"]["rows"] == len(ALWAYS) + 5
    assert "on 22 of 100 tokens" in output("verify", gguf, *JOB, "--rows", 5).splitlines()[0]
    assert "--rows" in refusal("verify", "--seed", 1)


@pytest.mark.parametrize(
    "options",
    [(), ("--sites", "layer_out"), ("--kv", "mixed"), ("--precision", "bf16", "--kv", "q8_0")],
)
def test_a_sampled_row_is_judged_as_in_the_whole(gguf, tmp_path, options):
    trace = record(gguf, tmp_path / "t.h5", *JOB, *options)
    whole, sampled = (judge("check", trace, *rows)["sites"] for rows in ((), ("--rows", 100)))
    ratios = [site["ratio"] or 0 for site in whole]
    assert [site["ratio"] or 0 for site in sampled] == pytest.approx(ratios, rel=0.05)


@pytest.mark.parametrize("fault", ["rope-position-restart", "mask-missing", "weight-transposed"])
def test_a_fault_is_placed_and_named_from_a_sample(gguf, fault):
    job = ("verify", gguf, *JOB, "--inject", f"{fault}@2")
    found = first(*job, "--rows", 4)
    assert (place(found), found["cause"]) == (place(first(*job)), fault)
