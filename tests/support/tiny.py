"""Tiny random-weight instances of mlx-lm's own classes, with every kind of cache, and a tokenizer."""

import importlib
import inspect
import json
import re
from functools import cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from mlx_fill.server.engine.model.scripted import ScriptedModel, by_prompt
from tests.support.cards import CHATML, make_card

WIDTH = 768
WINDOW = 12

_COMMON = {
    "vocab_size": WIDTH,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {"head_dim": 64},
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window_pattern": 2,
        "sliding_window": WINDOW,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": WIDTH,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "deepseek_v3": {
        "num_key_value_heads": 2,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
    },
    "lfm2": {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_multiple_of": 16,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1],
    },
    "nemotron_h": {
        "hybrid_override_pattern": ["M", "*", "-", "M"],
        "attention_bias": False,
        "mamba_num_heads": 2,
        "mamba_head_dim": 32,
        "mamba_proj_bias": False,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "mlp_bias": False,
        "layer_norm_epsilon": 1e-5,
        "use_bias": False,
        "use_conv_bias": True,
    },
}


def config(name, **changes):
    return {"model_type": name, **_COMMON, **ARCHITECTURES.get(name, {}), **changes}


def tiny(name, seed=0, **changes):
    """The weights are large enough for every token of context to sway the output."""
    classes = importlib.import_module(f"mlx_lm.models.{name}")
    module = classes.Model(classes.ModelArgs.from_dict(config(name, **changes)))
    keys = iter(mx.random.split(mx.random.key(seed), 500))

    def drawn(weight):
        noise = mx.random.normal(weight.shape, key=next(keys))
        return noise * 0.2 if weight.ndim > 1 else 1 + noise * 0.1

    module.update(tree_map(drawn, module.parameters()))
    module.eval()
    mx.eval(module.parameters())
    return module


@cache
def tiny_tokenizer(control=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([inspect.getsource(re), CHATML], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *control])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")


def tiny_card(template=CHATML, control=(), eos=(), **options):
    return make_card(template, eos=eos, tokenizer=tiny_tokenizer(control + eos), **options)


class Steered(nn.Module):
    """A real architecture, with its real caches, whose choice of token is overruled by a script."""

    def __init__(self, module, card, replies):
        super().__init__()
        self.real = module
        self.scripted = ScriptedModel(card.vocabulary(WIDTH), by_prompt(replies))

    def make_cache(self):
        return make_prompt_cache(self.real) + self.scripted.make_cache()

    def __call__(self, inputs, cache=None):
        return self.real(inputs, cache=cache[:-1]) + 3 * self.scripted(inputs, cache[-1:])


def save_tiny(folder, name="llama", template=CHATML, **changes):
    """A model folder, as `mlx-fill serve` takes it."""
    save_model(folder, tiny(name, **changes))
    (folder / "config.json").write_text(json.dumps(config(name, **changes)))
    tiny_tokenizer().save_pretrained(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder
