import json

import pytest

from tests.support.program import make_model

AWKWARD = "</script><img src=x onerror=alert(1)>|`*a*_b_ [c](d) &amp; ]]> \x1b[2J\x07\n\ufffe"
AWKWARD_SHOWN = (
    r"</script><img src=x onerror=alert(1)>|`*a*_b_ [c](d) &amp; ]]> \x1b[2J\x07\n\xef\xbf\xbe"
)
HALF_A_CHARACTER = 3 + 0xE2


@pytest.fixture(scope="session")
def awkward_model(tmp_path_factory):
    """Its last token is AWKWARD."""
    model = make_model(tmp_path_factory.mktemp("awkward") / "a<b>|model", "--layers", 2)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    last = next(piece for piece, index in vocabulary.items() if index == 511)
    vocabulary[AWKWARD] = vocabulary.pop(last)
    tokenizer["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


@pytest.fixture(params=[(511, AWKWARD_SHOWN), (HALF_A_CHARACTER, r"\xe2")], ids=["markup", "half"])
def awkward(request, awkward_model):
    """A command that diverges at an awkward token, and how reports should show that token."""
    token, shown = request.param
    return ("verify", awkward_model, "--tokens", f"{token},5,6", "--inject", "attn-scale@1"), shown
