"""Holds each GGUF pre-tokenizer to llama-tokenize."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("gguf")

from tests.support.gguf_files import byte_level_fields, rewrite  # noqa: E402
from tests.support.program import ids, make_model  # noqa: E402

TEXT = (
    "It's 12345 km; THEY'RE at the openDoor (x_y = a->b + 3.14).\n\n  We'll see 2024/10 of "
    "o'sullivan\t`a`|$b;\n/usr/.name HTTPServer 1234567,    日本語のテキスト、中文abc 한국어 "
    "привет café हिन्दी 🙂!\r\n \n     end  "
)
SOURCE = (Path(__file__).parents[2] / "model/tokenizer/word_rules.cpp").read_text()
RULES = re.findall(r'^      \{(?:\.names = )?((?:"[^"]*"\s*)+)', SOURCE, re.MULTILINE)
NAMES = [name for rule in RULES for name in rule.replace('"', " ").split()]
MARK_SPACES = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")

# The models' own patterns keep a combining mark in its word, which build 9222 does not for these.
CUT_AT_MARKS = ("tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2", "kimi-k2")


@cache
def vocabulary(marks_spaces):
    """Any two neighbours in the text merge, so each way of cutting it gives other ids."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    if marks_spaces:
        made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    else:
        made.pre_tokenizer = bytewise(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=[] if marks_spaces else bytewise.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([TEXT[at : at + 2] for at in range(len(TEXT))], trainer)
    return made


def test_the_names_were_found():
    assert {"default", "gpt-4o", "qwen35", "deepseek-v3", "gemma4"} < {*NAMES}


# Build 9222 gives Pixtral the rule of Llama 3, and later builds its own.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "pixtral"])
def test_ids_are_those_of_llama_cpp(tmp_path, name):
    if not shutil.which("llama-tokenize"):
        pytest.skip("needs llama-tokenize")
    words = vocabulary(name in MARK_SPACES)
    text = TEXT.replace("हिन्दी", "") if name in CUT_AT_MARKS else TEXT
    fields = byte_level_fields(words, name)
    fields |= {"tokenizer.ggml.add_bos_token": None, "tokenizer.ggml.bos_token_id": 1}
    if name == "gemma4":
        fields |= {"tokenizer.ggml.model": name, "tokenizer.ggml.add_bos_token": False}
    sizes = ("--layers", 1, "--hidden", 4, "--heads", 1, "--vocab", words.get_vocab_size())
    model = rewrite(make_model(tmp_path / "base.gguf", *sizes), tmp_path / "m.gguf", fields)
    theirs = subprocess.run(
        ["llama-tokenize", "-m", model, "-p", text, "--ids", "--no-escape"],
        capture_output=True,
        check=False,
    )
    if b"unknown pre-tokenizer" in theirs.stderr:
        pytest.skip("needs a newer llama.cpp")
    ours = ids("tokenize", model, f"--prompt={text}")
    assert [*map(words.id_to_token, ours)] == [*map(words.id_to_token, json.loads(theirs.stdout))]
