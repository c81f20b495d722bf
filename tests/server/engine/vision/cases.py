"""Tiny models of each family, as their makers publish them. Both the tests and the oracle build on these."""

import json
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WIDTH = 320
REPLY_TOKENS = 4
CONTROL = (
    *("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)
IDS = {token: 256 + number for number, token in enumerate(CONTROL)}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKUP' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Text and pictures. The oracle answers the first turn alone, and then all three.
TURNS = (("user", "Look:", 0, "What is it?"), ("assistant", "A thing."), ("user", 1, "And these?", 0))
SIZES = ((150, 90), (60, 110))

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _LAYERS | {
    "hidden_size": 48,
    "vocab_size": WIDTH,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32_768,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA4_TEXT = _TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": WIDTH,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": False,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
    "pad_token_id": 0,
}
_GEMMA4_VISION = _LAYERS | {
    "model_type": "gemma4_vision",
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "position_embedding_size": 64,
}
_GEMMA4_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}


@dataclass(frozen=True)
class Case:
    markup: str
    processor: dict
    config: dict


def _gemma4(**text):
    config = {
        "model_type": "gemma4",
        "vocab_size": WIDTH,
        "image_token_id": IDS["<|image|>"],
        "text_config": _GEMMA4_TEXT | {"model_type": "gemma4_text"} | text,
        "vision_config": _GEMMA4_VISION,
        "audio_config": None,
    }
    return Case("<|image|>", _GEMMA4_PROCESSOR, config)


CASES = {
    "qwen3_5": Case(
        "<|vision_start|><|image_pad|><|vision_end|>",
        _HALVES | {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 2**24}},
        {
            "model_type": "qwen3_5",
            "image_token_id": IDS["<|image_pad|>"],
            "vision_start_token_id": IDS["<|vision_start|>"],
            "tie_word_embeddings": False,
            "text_config": _TEXT
            | {
                "model_type": "qwen3_5_text",
                "full_attention_interval": 2,
                "linear_num_value_heads": 2,
                "linear_num_key_heads": 1,
                "linear_key_head_dim": 32,
                "linear_value_head_dim": 32,
                "linear_conv_kernel_dim": 4,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 100.0,
                    "partial_rotary_factor": 0.5,
                    "mrope_section": [4, 2, 2],
                    "mrope_interleaved": True,
                },
            },
            "vision_config": {
                "model_type": "qwen3_5",
                "depth": 2,
                "hidden_size": 32,
                "intermediate_size": 48,
                "out_hidden_size": 48,
                "num_heads": 2,
                "patch_size": 8,
                "num_position_embeddings": 64,
                "deepstack_visual_indexes": [],
            },
        },
    ),
    "gemma3": Case(
        "<start_of_image>",
        _HALVES | {"size": {"height": 96, "width": 96}},
        {
            "model_type": "gemma3",
            "vocab_size": WIDTH,
            "image_token_index": IDS["<image_soft_token>"],
            "mm_tokens_per_image": 36,
            "text_config": _TEXT
            | {
                "model_type": "gemma3_text",
                "hidden_size": 64,  # mlx-lm rounds its root to bfloat16, and transformers does not.
                "sliding_window": 24,
                "sliding_window_pattern": 2,
                "mm_tokens_per_image": 36,
            },
            "vision_config": _LAYERS
            | {
                "model_type": "siglip_vision_model",
                "image_size": 96,
                "patch_size": 8,
                "vision_use_head": False,
            },
        },
    ),
    "gemma4": _gemma4(),
    "gemma4_small": _gemma4(
        use_bidirectional_attention=None, hidden_size_per_layer_input=8, num_kv_shared_layers=2
    ),
    "gemma4_unified": Case(
        "<|image|>",
        _GEMMA4_PROCESSOR,
        # As in the real one, an image fits the window. transformers would let a larger one see past it.
        _gemma4(model_type="gemma4_unified_text", sliding_window=80).config
        | {
            "model_type": "gemma4_unified",
            "vision_config": {
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "model_patch_size": 8,
                "mm_embed_dim": 32,
                "output_proj_dims": 32,
                "mm_posemb_size": 70,
            },
        },
    ),
    "mistral3": Case(
        "[IMG]",
        {"patch_size": 8, "size": {"longest_edge": 128}},
        {
            "model_type": "mistral3",
            "image_token_index": IDS["[IMG]"],
            "tie_word_embeddings": False,
            "text_config": _TEXT | {"model_type": "mistral", "rope_theta": 1000.0, "sliding_window": None},
            "vision_config": _LAYERS
            | {
                "model_type": "pixtral",
                "hidden_act": "silu",
                "head_dim": 16,
                "image_size": 128,
                "patch_size": 8,
            },
        },
    ),
    "smolvlm": Case(
        "<image>",
        _HALVES | {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        {
            "model_type": "idefics3",
            "image_token_id": IDS["<image>"],
            "scale_factor": 2,
            "pad_token_id": 0,
            "tie_word_embeddings": False,
            "text_config": _TEXT | {"model_type": "llama", "hidden_size": 64, "rope_theta": 1000.0},
            "vision_config": _LAYERS | {"model_type": "idefics3", "image_size": 64, "patch_size": 8},
        },
    ),
}


def picture(number, size=None):
    """Blocks of colour, with no symmetry."""
    blocks = np.random.RandomState(number).randint(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blocks).resize(size or SIZES[number], Image.Resampling.NEAREST)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")


def save(folder, case, shapes):
    """A model folder. Each weight is drawn from its name, so only names and shapes have to be stored."""

    def drawn(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return np.asarray(noise * 0.15 if len(shape) > 1 or "bias" in name else 1 + noise * 0.1, np.float32)

    save_file({name: drawn(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(case.config))
    (folder / "preprocessor_config.json").write_text(json.dumps(case.processor))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("MARKUP", case.markup)
    tokenizer.save_pretrained(folder)
    return folder
