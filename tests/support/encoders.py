"""Tiny embedding and rerank models, saved as transformers and sentence-transformers save theirs.

Each weight is drawn from its name, so `encoders.json` stores only shapes, and the outputs that
`record_encoders.py` got from sentence-transformers.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

RECORD = Path(__file__).with_suffix(".json")
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "<|im_start|>", "<|im_end|>"]
WORDS = "yes no the a cat dog sat on mat ran far query : system user assistant Document Query web".split()  # noqa: SIM905
WIDTH = 32
MAX_TOKENS = 96
QUERY = "the cat sat"
TEXTS = ["cat", "the dog ran far", "a cat sat on the mat", "a dog sat on a mat far", "the cat ran far " * 6]
TEXTS += ["no dog sat " * 7, "a mat on the dog " * 30]  # The last is over the limit.

REAL_EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL_QUERY = "When does the ferry leave?"
REAL_TEXTS = [
    "The ferry leaves at nine on weekdays.",
    "Rye bread keeps for about a week.",
    "Caffè, 東京 and naïve [1]!",
    "Boats sail each morning, unless there is a storm. " * 60,  # Over every limit.
]

_SIZES = {
    "vocab_size": 32,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": MAX_TOKENS,
    "pad_token_id": 1,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 16}
_MODERN = {"local_attention": 8, "local_rope_theta": 50.0} | dict.fromkeys(
    ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
)
_XLM = {"max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1}
_GEMMA = _DECODER | {
    "use_bidirectional_attention": True,
    "sliding_window": 8,
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 16,
}
_ONE_LABEL = {"num_labels": 1}

# For each: the class in transformers, and what its config has beside the sizes.
ARCHITECTURES = {
    name: (architecture, _SIZES | config)
    for name, (architecture, config) in {
        "bert": ("BertModel", {}),
        "bert-dense": ("BertModel", {}),
        "roberta": ("RobertaModel", _XLM),
        "xlm-roberta": ("XLMRobertaModel", _XLM),
        "modernbert": ("ModernBertModel", _MODERN),
        "qwen3": ("Qwen3Model", _DECODER),
        "gemma": ("Gemma3TextModel", _GEMMA),
        "bert-reranker": ("BertForSequenceClassification", _ONE_LABEL),
        "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", _XLM | _ONE_LABEL),
        "modernbert-reranker": ("ModernBertForSequenceClassification", _MODERN | _ONE_LABEL),
        "qwen3-reranker": ("Qwen3ForCausalLM", _DECODER),
    }.items()
}
_POOLING = {
    "bert-dense": "cls_token",
    "xlm-roberta": "cls_token",
    "roberta": "max_tokens",
    "qwen3": "lasttoken",
}
_DENSE = {  # Inputs, outputs, whether there is a bias, and the activation.
    "bert-dense": [(WIDTH, 8, True, "Tanh")],
    "gemma": [(WIDTH, 4 * WIDTH, False, "Identity"), (4 * WIDTH, WIDTH, False, "Identity")],
}


def recorded(name):
    return json.loads(RECORD.read_text())[name]


def write_encoder(parent, name, record=None):
    """Saves one of `ARCHITECTURES` in a folder of that name, and gives the folder."""
    record, folder = record or recorded(name), parent / name
    write_json(folder / "config.json", record["config"])
    _write_weights(folder, record["shapes"])
    _write_tokenizer(folder, name)
    if "reranker" not in name:
        _write_modules(folder, name)
    return folder


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _write_weights(folder, shapes):
    def draw(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
        return (values + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)

    save_file({name: draw(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")


def _write_tokenizer(folder, name):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(SPECIAL + WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A [SEP]" if "qwen3" in name else "[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] [SEP] $B [SEP]" if "roberta" in name else "[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if name.startswith("bert") else [])]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "model_input_names": inputs}
    write_json(folder / "tokenizer_config.json", config | {"model_max_length": MAX_TOKENS})


def _write_modules(folder, name):
    steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    mode = f"pooling_mode_{_POOLING.get(name, 'mean_tokens')}"
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False, mode: True}
    write_json(folder / "1_Pooling/config.json", pooling)
    for inputs, outputs, bias, activation in _DENSE.get(name, ()):
        steps.append(("Dense", path := f"{len(steps)}_Dense"))
        config = {"in_features": inputs, "out_features": outputs, "bias": bias}
        write_json(folder / path / "config.json", config | {"activation_function": f"torch.nn.{activation}"})
        shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if bias else {})
        _write_weights(folder / path, shapes)
    if name != "bert-dense":
        steps.append(("Normalize", f"{len(steps)}_Normalize"))
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{step}"}
        for at, (step, path) in enumerate(steps)
    ]
    write_json(folder / "modules.json", modules)
    if name == "qwen3":
        prompts = {"prompts": {"query": "query: ", "document": "web "}, "default_prompt_name": "document"}
        write_json(folder / "config_sentence_transformers.json", prompts)
