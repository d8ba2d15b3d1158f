"""Wide products are screened in f32, which must never change a verdict."""

import numpy as np
import pytest

from tests.support import traces
from tests.support.program import judge, make_model, record

SITE = "layers/0/ffn_up"
JOB = ("--tokens", "5,9,200,31,7,77", "--sites", "ffn_norm,ffn_up")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    shape = ("--layers", 1, "--hidden", 512, "--ffn", 512)
    return make_model(tmp_path_factory.mktemp("model") / "m.gguf", *shape)


def both(trace):
    return [judge("check", trace, "--products", name) for name in ("openblas", "scalar")]


def at_site(verdict):
    return next(site for site in verdict["sites"] if site["site"] == "ffn_up")


def test_its_own_rounding_takes_at_most_a_third_of_the_limit(wide, tmp_path):
    quick, exact = both(
        record(wide, tmp_path / "t.h5", *JOB, "--backend", "reference", "--float64")
    )
    assert at_site(exact)["ratio"] < 1e-6 < at_site(quick)["ratio"] < 1 / 3


# In f32 that rounding is as large as the engine's, and how large depends on OpenBLAS's kernel.
@pytest.mark.parametrize(("precision", "room"), [("f32", 1 / 3), ("f16", 0.05), ("bf16", 0.05)])
def test_a_right_product_passes_with_nearly_the_same_figures(wide, tmp_path, precision, room):
    quick, exact = both(record(wide, tmp_path / "t.h5", *JOB, "--precision", precision))
    assert quick["verdict"] == exact["verdict"] == "pass"
    assert at_site(quick)["sensitivity"] == pytest.approx(at_site(exact)["sensitivity"], rel=0.15)
    assert at_site(quick)["ratio"] == pytest.approx(at_site(exact)["ratio"], abs=room)
    assert at_site(quick)["ratio"] != at_site(exact)["ratio"]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("share", "verdict"), [(0.97, "pass"), (1.03, "diverged")])
def test_one_value_is_held_to_the_exact_limit(wide, tmp_path, precision, share, verdict):
    trace = record(wide, tmp_path / "t.h5", *JOB, "--precision", precision, "--float64")
    with traces.editing(trace) as (arrays, _):
        arrays[SITE][3, 100] += 1
    wrong = both(trace)[1]["first"]
    with traces.editing(trace) as (arrays, _):
        arrays[SITE][3, 100] = wrong["expected"] + share * wrong["limit"]
    quick, exact = both(trace)
    assert quick["verdict"] == exact["verdict"] == verdict
    assert at_site(quick)["ratio"] == pytest.approx(share, abs=0.001)


def not_a_number(arrays):
    arrays[SITE][2, 7] = np.nan


def infinite(arrays):
    arrays[SITE][2, 7] = np.inf


def squares_past_f32(arrays):
    arrays["layers/0/ffn_norm"][2] *= 1e25
    arrays[SITE][2] *= 1.5e25


def squares_below_f32(arrays):
    arrays["layers/0/ffn_norm"][2] *= 1e-25
    arrays[SITE][2] *= 1.5e-25


@pytest.mark.parametrize("spoil", [not_a_number, infinite, squares_past_f32, squares_below_f32])
def test_the_range_of_f32_hides_nothing(wide, tmp_path, spoil):
    trace = record(wide, tmp_path / "t.h5", *JOB)
    with traces.editing(trace) as (arrays, _):
        spoil(arrays)
    assert [at_site(verdict)["status"] for verdict in both(trace)] == ["diverges"] * 2


def test_a_row_of_large_rms_is_replayed_in_full(wide, tmp_path):
    trace = record(wide, tmp_path / "t.h5", *JOB, "--precision", "bf16")
    with traces.editing(trace) as (arrays, _):
        # About twice the noise in every value, which takes none past its limit.
        arrays[SITE][2] += 2.5 * 2**-8 * arrays[SITE][2].std() * (-1) ** np.arange(512)
    quick, exact = both(trace)
    assert quick["verdict"] == exact["verdict"] == "pass"
    for figure in ("ratio", "sensitivity"):
        assert at_site(quick)[figure] == pytest.approx(at_site(exact)[figure], rel=1e-4)
