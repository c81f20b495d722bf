"""Writes oracle.npz: what transformers makes of the cases. It needs torch, which the project does not have.

pip install torch transformers pillow && python -m tests.server.engine.vision.oracle
"""

import copy
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from tests.server.engine.vision.cases import CASES, IDS, REPLY_TOKENS, TURNS, picture, save

# The image processors are those that resize with Pillow. Each is paired with the code that spells its images.
GEMMA4 = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
SPELLINGS = {
    "qwen3_5": ("Qwen2VL", "Qwen3VL", {"image_token": "<|image_pad|>"}),
    "gemma3": (
        "Gemma3",
        "Gemma3",
        {
            "image_token": "<image_soft_token>",
            "full_image_sequence": f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n",
        },
    ),
    "gemma4": ("Gemma4", "Gemma4", GEMMA4),
    "gemma4_unified": ("Gemma4", "Gemma4", GEMMA4),
    "mistral3": ("Pixtral", None, {"image_token": "[IMG]"}),
    "idefics3": (
        "Idefics3",
        "Idefics3",
        {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_tag": "<global-img>",
            "image_seq_len": 16,
        },
    ),
}
OPTIONS = {
    "mistral3": {"patch_size": 16},
    "idefics3": {"return_row_col_info": True},
    # Its own processor has no Pillow form. It merges 2 by 2 patches of 4 pixels, which comes to this.
    "gemma4_unified": {"patch_size": 8, "pooling_kernel_size": 1},
}
NOT_FOR_THE_MODEL = ("rows", "cols", "num_crops", "num_soft_tokens_per_image")


def spell_pixtral(_, seen, number):
    """The one spelling that is restated here, since transformers' cannot be imported without torchvision."""
    height, width = seen["image_sizes"][number].tolist()
    return (
        ("[IMG]" * (width // 16) + "[IMG_BREAK]") * (height // 16 - 1) + "[IMG]" * (width // 16) + "[IMG_END]"
    )


def shapes_of(case, folder):
    fields = copy.deepcopy(case.config)
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    shapes = {name: array.shape for name, array in load_file(folder / "model.safetensors").items()}
    if case.config["model_type"] != "gemma3":
        return shapes
    # Its published weights have one more level.
    return {
        name.replace("vision_tower.", "vision_tower.vision_model."): shape for name, shape in shapes.items()
    }


def answer(case, folder, turns):
    """The prompt's ids, and the log probabilities of each token of a greedy reply."""
    kind = case.config["model_type"]
    pixels, spelling, fields = SPELLINGS[kind]
    processor = getattr(transformers, f"{pixels}ImageProcessorPil").from_pretrained(folder)
    pictures = [picture(part) for _, *parts in turns for part in parts if isinstance(part, int)]
    seen = processor(pictures, return_tensors="pt", **OPTIONS.get(kind, {}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [
        {
            "role": role,
            "content": [{"type": "image" if isinstance(p, int) else "text", "text": p} for p in parts],
        }
        for role, *parts in turns
    ]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    text, *pieces = text.split(case.markup if kind == "gemma3" else fields["image_token"])
    spell = getattr(transformers, f"{spelling}Processor").replace_image_token if spelling else spell_pixtral
    for number, piece in enumerate(pieces):
        text += spell(SimpleNamespace(image_processor=processor, **fields), seen, number) + piece
    prompt = tokenizer.encode(text)

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = {name: value for name, value in seen.items() if name not in NOT_FOR_THE_MODEL}
    ids = torch.tensor([prompt])
    if kind.startswith(("gemma", "qwen")):
        name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == IDS[fields["image_token"]]).int()
    options = {"max_new_tokens": REPLY_TOKENS, "eos_token_id": IDS["<|im_end|>"], "do_sample": False}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    reply = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return np.array(prompt, np.int16), torch.cat(reply.logits).log_softmax(-1).numpy()


def main():
    arrays = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            folder = Path(directory)
            shapes = shapes_of(case, folder)
            save(folder, case, shapes)
            arrays[f"{name}.shapes"] = np.array(json.dumps(shapes).encode())
            for turns in (1, 3):
                prompt, logprobs = answer(case, folder, TURNS[:turns])
                arrays |= {f"{name}.{turns}.prompt": prompt, f"{name}.{turns}.logprobs": logprobs}
    np.savez_compressed(Path(__file__).with_name("oracle.npz"), **arrays)


if __name__ == "__main__":
    main()
