import json
import os
import pty
import shutil
import subprocess

import pytest

from tests.support import traces
from tests.support.program import (
    PROGRAM,
    first,
    judge,
    listed,
    make_model,
    output,
    passes,
    place,
    refusal,
    run,
)

STEPS = ("--steps", "28,10,1")

# fault, the site where it first shows, and the first position that it touches under STEPS
FAULTS = [
    ("norm-eps", "attn_norm", 0),
    ("weight-transposed", "q_proj", 0),
    ("rope-pairing", "q_rope", 1),
    ("rope-same-position", "q_rope", 1),
    ("rope-position-restart", "q_rope", 28),
    ("rope-position-offset", "q_rope", 0),
    ("attn-scale", "attn_scores", 0),
    ("gqa-mapping", "attn_scores", 0),
    ("mask-missing", "attn_probs", 0),
    ("cache-overread", "attn_probs", 27),
    ("cache-stride", "attn_scores", 0),
    ("cache-k-as-v", "attn_context", 0),
    ("gate-up-swapped", "ffn_act", 0),
]


def test_built_in_model_passes_with_every_site_judged():
    verdict = passes("verify")
    assert 0 < verdict["coverage"].pop("sees") < 2e-5
    assert verdict["coverage"] == {
        "trusted": [],
        "judged": 4 * 17 + 3,
        "rows": 40,
        "missing": [],
        "unjudged": [],
        "omitted": [],
        "reaches_logits": True,
        "of_tokens": True,
    }
    assert verdict["drift"]["logits"]["top1_agreement"] == 1
    assert 0 < verdict["drift"]["logits"]["relative"] < 1e-5


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("weights", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_passes_for_every_weight_type_and_precision(tmp_path, weights, precision):
    model = make_model(tmp_path / "m.gguf", "--type", weights, "--layers", 2, "--tied")
    assert passes("verify", model, "--precision", precision)["coverage"]["unjudged"] == []


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "portable"])
def test_passes_at_awkward_widths(tmp_path, isa):
    sizes = ("--hidden", 51, "--ffn", 97, "--heads", 3, "--kv-heads", 1, "--head-dim", 22)
    model = make_model(tmp_path / "m", *sizes, "--vocab", 99, "--type", "bf16")
    if "not available on this CPU" in run("verify", model, "--isa", isa).stderr:
        pytest.skip(f"this CPU lacks {isa}")
    assert isa in passes("verify", model, "--isa", isa, "-n", 3)["run"]["candidate"]


@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_runs_on_an_older_cpu(cpu, isa):
    if not shutil.which("qemu-x86_64") or os.uname().machine != "x86_64":
        pytest.skip("needs qemu-x86_64")
    command = [
        "qemu-x86_64",
        "-cpu",
        cpu,
        PROGRAM,
        "verify",
        "--tokens",
        "1,2,3,4,5,6,7",
        "--json",
        "-",
    ]
    environment = {key: value for key, value in os.environ.items() if "OPENBLAS" not in key}
    verdict = json.loads(
        subprocess.run(command, capture_output=True, env=environment, check=True).stdout
    )
    assert isa in verdict["run"]["candidate"]


@pytest.mark.parametrize(("fault", "site", "position"), FAULTS)
def test_places_a_fault_and_blames_no_other_layer(gguf, fault, site, position):
    verdict = judge("verify", gguf, *STEPS, "--inject", f"{fault}@2")
    assert place(verdict["first"]) == (2, site)
    assert verdict["first"]["position"] == position
    assert {finding["layer"] for finding in verdict["findings"]} == {2}


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("embed-scale", (None, "embed")),
        ("attn-scale", (0, "attn_scores")),
        ("attn-scale=0.2501@3", (3, "attn_scores")),
        ("attn-scale@1:attn_context", (1, "attn_context")),
        ("cache-stride@1:attn_context", (1, "attn_context")),
        ("rope-same-position@3:k_rope", (3, "k_rope")),
        ("weight-transposed@1:ffn_down", (1, "ffn_down")),
        ("weight-transposed@all:logits", (None, "logits")),
    ],
)
def test_plants_a_fault_where_it_is_told(gguf, fault, where):
    assert place(first("verify", gguf, "--inject", fault)) == where


def test_names_exactly_the_wrong_heads(gguf):
    wrong = [head for head in range(8) if head % 4 != head // 2]
    assert first("verify", gguf, "--inject", "gqa-mapping")["heads"] == wrong
    assert first("verify", gguf, "--inject", "rope-pairing@0:k_rope")["heads"] == [0, 1, 2, 3]
    assert first("verify", gguf, "--inject", "gate-up-swapped")["heads"] == []


def test_finds_a_second_fault_behind_the_first(gguf):
    faults = ("--inject", "gate-up-swapped@3", "--inject", "weight-transposed@0:o_proj")
    findings = judge("verify", gguf, *faults)["findings"]
    assert [place(finding) for finding in findings] == [(0, "o_proj"), (3, "ffn_act")]


@pytest.mark.parametrize("products", ["scalar", "openblas"])
def test_either_kind_of_product_gives_the_verdict(gguf, products):
    assert passes("verify", gguf, "--products", products)["run"]["products"] == products
    found = first("verify", gguf, "--products", products, "--inject", "weight-transposed@1")
    assert place(found) == (1, "q_proj")


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ISA", "none")
    assert "'none' is not available" in refusal("verify")
    assert "portable" in passes("verify", "--isa", "portable")["run"]["candidate"]


def test_only_a_long_job_leaves_the_scalar_code(gguf):
    for rows, products in ((3, "scalar"), (400, "openblas")):
        job = ("--tokens", listed(range(rows)), "--layers", 0, "--products", "auto")
        assert passes("verify", gguf, *job)["run"]["products"] == products


@pytest.mark.parametrize(
    "arguments", [("--inject", "rope-same-position", "--steps", 1), ("--inject", "attn-scale=0.25")]
)
def test_a_fault_that_changes_nothing_is_an_error(gguf, arguments):
    assert "changes nothing" in refusal("verify", gguf, *arguments)


def test_sites_that_are_passed_over_cannot_hide_a_fault(gguf):
    assert passes("verify", gguf, "--sites", "layer_out")["coverage"]["judged"] == 4
    found = first("verify", gguf, "--sites", "layer_out", "--inject", "attn-scale@2")
    assert (place(found), found["after_layer"], found["after_site"]) == (
        (2, "layer_out"),
        1,
        "layer_out",
    )
    found = first("verify", gguf, "--sites", "logits", "--inject", "cache-overread@2")
    assert (found["site"], found["after_site"]) == ("logits", "tokens")


def test_layers_are_judged_on_their_own(gguf):
    verdict = judge("verify", gguf, "--layers", "2-3", "--inject", "attn-scale@1")
    assert (verdict["verdict"], verdict["coverage"]["judged"]) == ("pass", 2 * 17)
    assert not verdict["coverage"]["reaches_logits"]
    assert "planted fault" in verdict["warnings"][0]


def test_both_backends_are_fed_the_references_tokens(gguf, tmp_path):
    job = (gguf, "--tokens", "1,2,3", "-n", 9)
    first("verify", *job, "--out", tmp_path, "--inject", "gate-up-swapped")
    assert sorted(os.listdir(tmp_path)) == ["candidate.h5", "reference.h5"]
    greedy = output("generate", *job, "--ids", "--backend", "reference").strip()
    for name in os.listdir(tmp_path):
        assert listed(traces.read(tmp_path / name)["tokens"]) == greedy


def test_kept_traces_of_the_built_in_model_can_be_replayed(tmp_path):
    passes("verify", "--out", tmp_path)
    assert (
        passes("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")["method"] == "replay"
    )


def test_scores_are_left_out_of_a_long_run_unless_asked_for(tmp_path):
    model = make_model(
        tmp_path / "m.gguf", "--layers", 1, "--hidden", 32, "--heads", 2, "--context", 128
    )
    job = ("verify", model, "--tokens", listed(range(257)))
    assert passes(*job)["coverage"]["omitted"] == ["layers/0/attn_scores", "layers/0/attn_probs"]
    assert passes(*job, "--sites", "all")["coverage"]["omitted"] == []
    assert place(first(*job, "--inject", "attn-scale")) == (0, "attn_context")
    result = run(*job, "--verbose")
    assert "past 256 tokens" in result.stdout
    assert "past the model's declared context of 128" in result.stderr


def test_text_opens_with_what_to_act_on(gguf):
    result = run(
        "verify", gguf, "--prompt", "the cat sat", "--inject", "rope-same-position@1", "-v"
    )
    lines = result.stdout.splitlines()
    assert lines[0] == "DIVERGED at layer 1, q_rope, heads 0-7 (of 8)"
    assert 'position 1 in step 0: id 287 " t"' in lines[4]
    assert lines[1].startswith("  cause      rope-same-position: the engine gives every row")
    assert "expected" in lines[5] and "times the rounding noise" in lines[6]
    assert "  q_rope           . X . .  4e-07" in lines
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(no_color, coloured):
    ours, theirs = pty.openpty()
    subprocess.run(
        [PROGRAM, "verify"], stdout=theirs, env={**os.environ, "NO_COLOR": no_color}, check=True
    )
    assert os.read(ours, 100).startswith(b"\x1b[1;32mPASS" if coloured else b"PASS")
