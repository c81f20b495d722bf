"""Makes a folder for `mlx-fill bench --replay`: Qwen's vocabulary under a chat template, and no weights."""

import argparse
import copy
import json
from pathlib import Path

from tests.support.cards import markers_in, qwen_tokenizer

CONTEXT_TOKENS = 262_144


def write(folder: Path, template: str, eos: list[str]) -> None:
    tokenizer = copy.deepcopy(qwen_tokenizer())
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([m for m in (*markers_in(template), *eos) if m not in known], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    config = {"max_position_embeddings": CONTEXT_TOKENS, "eos_token_id": tokenizer.convert_tokens_to_ids(eos)}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("template", type=Path, help="a jinja chat template")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--eos",
        action="append",
        default=[],
        help="a marker that ends a turn, besides the one after an answer",
    )
    args = parser.parse_args()
    write(args.folder, args.template.read_text(encoding="utf-8"), args.eos)
