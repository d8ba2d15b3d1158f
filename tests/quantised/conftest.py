import pytest

from tests.support.program import make_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A small Llama folder whose widths every format's groups divide."""
    sizes = ("--layers", 2, "--hidden", 128, "--ffn", 256, "--heads", 4, "--kv-heads", 2)
    return make_model(tmp_path_factory.mktemp("model") / "source", *sizes, "--untied")


@pytest.fixture
def run(tmp_path):
    """Records a transformers model: two prefill steps and two of one token."""
    from tests.support.transformers_runs import TOKENS, run_recorded

    return lambda model, skip=(): run_recorded(model, TOKENS[:24], tmp_path, [13, 9, 1, 1], skip)
