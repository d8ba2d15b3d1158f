import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lint(root, path, text):
    (root / path).parent.mkdir(parents=True)
    (root / path).write_text(text)
    command = [sys.executable, ROOT / "scripts/check_layers.py", root]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_include_may_point_down(tmp_path):
    assert lint(tmp_path, "harness/replay/a.cpp", '#include "reference/ops/op.hpp"').returncode == 0


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("harness/replay/a.cpp", '#include "harness/causes/search.hpp"', "may not include"),
        ("harness/replay/a.cpp", '#include "reference/families/decoder.hpp"', "may not include"),
        ("reference/ops/a.hpp", '#include "engine/ops.hpp"', "may not include engine"),
        ("harness/trace/a.hpp", "SiteKind kind;", "may not use SiteKind"),
        ("harness/run/a.cpp", "std::get_if<reference::Linear>(&op)", "may not use get_if"),
        ("harness/judge/a.cpp", '#include "harness/models/any_model.hpp"', "may not include"),
        ("harness/causes/a.cpp", 'one.fault->name == "norm-eps"', "a trait"),
        ("harness/new/a.cpp", "", "not among the rooms"),
    ],
)
def test_what_breaks_the_layers_is_named(tmp_path, path, text, message):
    result = lint(tmp_path, path, text)
    assert result.returncode == 1
    assert result.stderr.startswith(path) and message in result.stderr
