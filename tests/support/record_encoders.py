"""Writes `encoders.json`. It needs PyTorch, which the project does not have:

uv run --no-project --with sentence-transformers python -m tests.support.record_encoders
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import encoders

QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def rounded(values):
    return torch.as_tensor(values).double().round(decimals=6).tolist()


def vectors(model, texts):
    return rounded(SentenceTransformer(str(model), device="cpu").encode(texts))


def logits(model, query, texts):
    scorer = CrossEncoder(str(model), device="cpu", activation_fn=torch.nn.Identity())
    return rounded(scorer.predict([(query, text) for text in texts])[:, None])


@torch.no_grad()
def log_odds(folder, query, texts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = [tokenizer.encode(QWEN_PROMPT.format(query, text), add_special_tokens=False) for text in texts]
    last = [model(torch.tensor([ids])).logits[0, -1] for ids in prompts]
    return rounded([[row[yes] - row[no]] for row in last])


def record_tiny(parent, name):
    architecture, sizes = encoders.ARCHITECTURES[name]
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(architectures=[architecture], **sizes)
    shapes = {key: list(weight.shape) for key, weight in model_class(config).state_dict().items()}
    record = {"config": json.loads(config.to_json_string()), "shapes": shapes}
    folder = encoders.write_encoder(parent, name, record)
    if name == "qwen3-reranker":
        return record | {"outputs": log_odds(folder, encoders.QUERY, encoders.TEXTS[:4])}
    if "reranker" in name:
        return record | {"outputs": logits(folder, encoders.QUERY, encoders.TEXTS)}
    return record | {"outputs": vectors(folder, encoders.TEXTS)}


def main():
    with tempfile.TemporaryDirectory() as parent:
        records = {name: record_tiny(Path(parent), name) for name in encoders.ARCHITECTURES}
    for name in encoders.REAL_EMBEDDERS:
        records[name] = {"outputs": vectors(name, encoders.REAL_TEXTS)}
    scores = logits(encoders.REAL_RERANKER, encoders.REAL_QUERY, encoders.REAL_TEXTS)
    records[encoders.REAL_RERANKER] = {"outputs": scores}
    lines = [f'"{name}": {json.dumps(record, separators=(",", ":"))}' for name, record in records.items()]
    encoders.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
