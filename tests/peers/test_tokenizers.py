"""Holds the tokenizers to the `tokenizers` and `sentencepiece` packages."""

import io
import json
import random
import shutil
from pathlib import Path

import pytest

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("gguf")

from tokenizers import AddedToken, Regex, normalizers, processors  # noqa: E402
from tokenizers import pre_tokenizers as pre  # noqa: E402

from tests.support.gguf_files import byte_level_fields, rewrite  # noqa: E402
from tests.support.program import ids, listed, make_model, output, refusal  # noqa: E402

TEXTS = [
    "Hello, world! It's 5 o'clock; we'LL see what they'VE done.",
    "café naïve Ångström cafe\u0301 ﬁn straße İstanbul",
    "日本語のテキスト、中文文本，한국어 텍스트",
    "🙂 👩‍👩‍👧‍👦 🇫🇷 ok👍🏽",
    "1 12 123 1234567 3.14159 ½ ٣٤ x²",
    " a  b   c        d\t\te \u00a0f\u3000g  ",
    "line\n\n  indented\r\n\n \n",
    "<s>one</s> two <s> three<|im_start|>user\n four<|im_end|><|endoftext|> <|im_",
    "a <tool> b<tool>c  <word> d",
    " ",
]
ALPHABET = [
    *"abcdeTHE   \n\t'.,-12é日🙂▁",
    "\u0301",
    "'s",
    " the",
    "<s>",
    "<tool>",
    "<word>",
    "<|im_end|>",
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARK_SPACES = normalizers.Replace(" ", "▁")


def split_then_bytes(pattern):
    return pre.Sequence(
        [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]
    )


# normalizer, pre-tokenizer
STYLES = {
    "gpt-2": (None, pre.ByteLevel(add_prefix_space=False)),
    "llama-bpe": (None, split_then_bytes(LLAMA3_PATTERN)),
    "smollm": (None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "qwen2": (normalizers.NFC(), split_then_bytes(LLAMA3_PATTERN.replace("{1,3}", ""))),
    "tekken": (None, split_then_bytes(TEKKEN_PATTERN)),
    "dbrx": (None, split_then_bytes(LLAMA3_PATTERN)),
    "prefixed": (
        normalizers.NFKC(),
        pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]),
    ),
    "pieces-prepend": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "pieces-first": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "pieces-always": (normalizers.NFC(), pre.Metaspace(prepend_scheme="always", split=True)),
    "pieces-split": (None, pre.Split(" ", "merged_with_previous")),
    "pieces-gemma": (MARK_SPACES, pre.Split(" ", "merged_with_previous")),
}


def all_texts():
    seeded = random.Random(1)
    return TEXTS + ["".join(seeded.choices(ALPHABET, k=seeded.randrange(1, 40))) for _ in range(25)]


def corpus():
    return [
        *(Path(__file__).parents[2] / "LICENSE").read_text().splitlines(),
        *TEXTS[:2],
        *TEXTS[4:7],
    ] * 3


def train(style):
    pieces = style.startswith("pieces")
    model = tokenizers.models.BPE(
        byte_fallback=pieces, ignore_merges=style in ("llama-bpe", "tekken")
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = STYLES[style]
    special = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256) if pieces]
    alphabet = [] if pieces else pre.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def assert_same_ids(model, encode, texts=None):
    for text in texts or all_texts():
        assert ids("tokenize", model, f"--prompt={text}") == encode(text), repr(text)


def with_tokenizer(fields, tmp_path):
    sizes = (
        "--layers",
        1,
        "--hidden",
        4,
        "--heads",
        1,
        "--vocab",
        len(fields["tokenizer.ggml.tokens"]),
    )
    return rewrite(make_model(tmp_path / "base.gguf", *sizes), tmp_path / "m.gguf", fields)


@pytest.mark.parametrize("style", STYLES)
def test_tokenizer_json(tmp_path, style):
    tokenizer = train(style)
    tokenizer.add_tokens(
        [
            AddedToken("<tool>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("<word>", normalized=True),
        ]
    )
    model = make_model(tmp_path / "model", "--vocab", 1024)
    tokenizer.save(str(model / "tokenizer.json"))
    assert_same_ids(model, lambda text: tokenizer.encode(text).ids)


@pytest.mark.parametrize("style", ["gpt-2", "llama-bpe", "smollm", "qwen2", "tekken", "dbrx"])
def test_byte_level_gguf(tmp_path, style):
    tokenizer = train(style)
    model = with_tokenizer(byte_level_fields(tokenizer, style), tmp_path)
    assert_same_ids(model, lambda text: tokenizer.encode(text).ids)
    tokens = listed(tokenizer.encode(TEXTS[2]).ids)
    assert output("generate", model, "--tokens", tokens, "-n", 0) == TEXTS[2] + "\n"


def test_sentencepiece_gguf(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    peer = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    settings = {
        "tokenizer.ggml.tokens": peer.id_to_piece(list(range(700))),
        "tokenizer.ggml.scores": peer.get_score(list(range(700))),
    }
    plain = [text for text in all_texts() if "<s>" not in text]
    assert_same_ids(with_tokenizer(settings, tmp_path), lambda text: [1, *peer.encode(text)], plain)


def test_the_random_models_own_tokenizer(gguf, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for model in (gguf, folder):
        assert_same_ids(model, lambda text: tokenizer.encode(text).ids)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"add_prefix_space": False}),
        ("llama", {"add_bos_token": False}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("mistral", {}),
        ("phi3", {}),
    ],
)
def test_legacy_false_counts_where_transformers_reads_it(tmp_path, family, settings):
    transformers = pytest.importorskip("transformers", minversion="5")
    model = make_model(tmp_path / "m", "--family", family)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False} | settings
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_ids(model, transformers.AutoTokenizer.from_pretrained(model).encode)


def test_smollm2(smollm2, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    for model in (smollm2, with_tokenizer(byte_level_fields(tokenizer, "smollm"), tmp_path)):
        assert_same_ids(model, lambda text: tokenizer.encode(text).ids)


def test_an_unknown_tokenizer_is_named_and_ids_still_work(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    tokenizers.Tokenizer(tokenizers.models.WordPiece()).save(str(model / "tokenizer.json"))
    assert "'WordPiece' is not supported" in refusal("tokenize", model, "--prompt", "a")
    assert output("verify", model, "--tokens", "1,2").startswith("PASS")
