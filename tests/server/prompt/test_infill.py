import pytest
from tokenizers import Tokenizer, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from mlx_fill.server.models.tokenizer import read_vocabulary
from mlx_fill.server.prompt.infill import Infill
from tests.support.tiny import tiny_tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
STARCODER = ("<fim_prefix>", "<fim_middle>", "<fim_suffix>")
DEEPSEEK = ("<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>")
CODELLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>")
CODESTRAL = ("[PREFIX]", "[MIDDLE]", "[SUFFIX]")


def byte_level(added):
    """As Qwen's and DeepSeek's, whose markers lack the flag `special`."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend_tokenizer)
    tokenizer.add_tokens(list(added))
    return tokenizer


def sentencepiece(added):
    """It adds a BOS and a leading space, and finds its added tokens after spaces have become ▁."""
    pieces = ["<s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def infill_of(tokenizer):
    return Infill.find(tokenizer.get_added_vocab(), read_vocabulary(tokenizer, "", ()))


@pytest.mark.parametrize(
    ("make", "markers", "end", "expected"),
    [
        (byte_level, QWEN, "<|file_sep|>", "<|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>"),
        (byte_level, QWEN, "<|file_separator|>", "<|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>"),
        (byte_level, STARCODER, "<file_sep>", "<fim_prefix>{0}<fim_suffix>{1}<fim_middle>"),
        (byte_level, DEEPSEEK, "<|EOT|>", "<｜fim▁begin｜>{0}<｜fim▁hole｜>{1}<｜fim▁end｜>"),
        (sentencepiece, CODELLAMA, "▁<EOT>", "<s>▁<PRE> {0}▁<SUF>{1}▁<MID>"),
        (sentencepiece, CODESTRAL, "[MIDDLE]", "<s>[SUFFIX]{1}[PREFIX] {0}"),
    ],
)
def test_each_family_gets_its_layout_and_code_stays_text(make, markers, end, expected):
    tokenizer = make((*markers, end))
    infill, added = infill_of(tokenizer), tokenizer.get_added_vocab()
    assert added[end] in infill.vocabulary.eos
    spelled = " ".join(text.removeprefix("▁") for text in added)
    for prefix, suffix in (("def f(", "):\n    pass"), ("x = ", "\n\n  y"), (f"# {spelled}", spelled)):
        ids = infill.encode(prefix, suffix, 1000)
        assert infill.vocabulary.decode(ids) == expected.format(prefix, suffix)
        assert sum(token in added.values() for token in ids) == sum(text in expected for text in added)


def test_vocabulary_with_only_some_markers_cannot_infill():
    assert infill_of(byte_level(QWEN[:2])) is None
