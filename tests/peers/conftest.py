import pytest

from tests.support import llama_cpp


@pytest.fixture(scope="session")
def smollm2_quantised(smollm2, tmp_path_factory):
    pytest.importorskip("gguf")
    pytest.importorskip("torch")
    from tests.support.gguf_files import convert_llama

    source = convert_llama(smollm2, tmp_path_factory.mktemp("smollm2") / "f16.gguf", "smollm")

    def quantise(kind):
        target = source.with_stem(kind)
        if not target.exists():
            llama_cpp.tool("llama-quantize", source, target, kind)
        return target

    return quantise
