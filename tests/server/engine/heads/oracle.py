"""Writes `oracle.npz` and `oracle.json`: what transformers computes for the heads of `cases.py`, and their
tensors' names and shapes in a checkpoint. It needs torch, so run it outside the project's environment:

    pip install torch transformers && python tests/server/engine/heads/oracle.py
"""

import copy
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
from cases import ASSISTANTS, MODELS, TOKENS, WINDOW, drawn, inputs
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel


def tensors(shapes):
    return {name: torch.tensor(drawn(name, shape)) for name, shape in shapes.items()}


def build(kind):
    config = copy.deepcopy(MODELS[kind])
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind + "_text" * ("qwen" in kind), **config))


def mtp(kind, folder):
    """The head's layer is named as the model's last layer is when transformers saves it."""
    qwen = "qwen" in kind
    build(kind).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    size = MODELS[kind]["hidden_size"]
    prefix = "mtp.layers.0." if qwen else "model.layers.2."
    shapes = {
        prefix + name.split("layers.1.")[1]: list(t.shape) for name, t in saved.items() if "layers.1." in name
    }
    if qwen:
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        shapes |= {"mtp.fc.weight": [size, 2 * size]} | {f"mtp.{name}.weight": [size] for name in norms}
    else:
        norms = ("enorm", "hnorm", "shared_head.norm")
        shapes |= {f"{prefix}eh_proj.weight": [size, 2 * size]} | {
            f"{prefix}{n}.weight": [size] for n in norms
        }
    save_file(saved | tensors(shapes), folder / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for name, table in (("embedding", model.get_input_embeddings()), ("output", model.lm_head)):
        table.weight.copy_(torch.tensor(drawn(name, table.weight.shape)))
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types, model.config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\." if qwen else re.escape(prefix)]
    head = MtpModel.from_pretrained(model)
    tokens, hidden = map(torch.tensor, inputs())

    def run(count, hidden):
        return head.forward_layer(
            0, hidden, torch.arange(1, count + 1)[None], None, input_ids=tokens[:, :count]
        )

    states = run(TOKENS + 1, torch.cat([hidden, run(TOKENS, hidden)[:, -1:]], 1))
    return shapes, model.lm_head(states)


def assistant(config):
    """Two depths, after `TOKENS` tokens whose keys and values are drawn."""
    head = Gemma4AssistantForCausalLM(Gemma4AssistantConfig(**copy.deepcopy(config))).eval()
    shapes = {name: list(t.shape) for name, t in head.state_dict().items() if name != "lm_head.weight"}
    head.load_state_dict(tensors(shapes), strict=False)
    model = MODELS["gemma4_text"]
    caches = {
        kind: tuple(
            torch.tensor(drawn(f"{part} {layer}", (1, 1, TOKENS, size)))[:, :, -kept:] for part in "kv"
        )
        for kind, layer, size, kept in (
            ("sliding_attention", 2, model["head_dim"], WINDOW - 1),
            ("full_attention", 3, model["global_head_dim"], TOKENS),
        )
    }
    size = model["hidden_size"]
    embedding = torch.tensor(drawn("embedding", (model["vocab_size"], size))) * size**0.5
    tokens, hidden = map(torch.tensor, inputs())
    hidden, logits = hidden[:, -1:], []
    for token in tokens[:, -2:].split(1, 1):
        joined = torch.cat([embedding[token], hidden], -1)
        output = head(inputs_embeds=joined, position_ids=torch.tensor([[TOKENS]]), shared_kv_states=caches)
        hidden = output.last_hidden_state
        logits.append(output.logits)
    return shapes, torch.cat(logits, 1)


def main():
    results = {name: assistant(config) for name, config in ASSISTANTS.items()}
    for kind in (kind for kind in MODELS if kind != "gemma4_text"):
        with tempfile.TemporaryDirectory() as folder:
            results[kind] = mtp(kind, Path(folder))
    here = Path(__file__).parent
    lines = [f"{json.dumps(name)}: {json.dumps(shapes)}" for name, (shapes, _) in results.items()]
    (here / "oracle.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez(here / "oracle.npz", **{name: logits.numpy() for name, (_, logits) in results.items()})


if __name__ == "__main__":
    with torch.no_grad():
        main()
