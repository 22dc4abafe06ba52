"""Embedding shuffled paragraphs with all-MiniLM-L6-v2, in padded batches of 32. It needs torch.

python benchmarks/embed.py [PARAGRAPHS]
"""

import contextlib
import importlib.util
import io
import sys
from pydoc_data.topics import topics

import datasets
import numpy as np
from common import HEADER, on_disk, race, scratch

import dscache

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = {"batched": True, "batch_size": 32}


def embedder():
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def embed(batch):
        tokens = tokenizer(batch["text"], padding=True, truncation=True, max_length=256, return_tensors="pt")
        with torch.no_grad():
            states = model(**tokens).last_hidden_state
        mask = tokens["attention_mask"].unsqueeze(-1)
        return {"vector": ((states * mask).sum(1) / mask.sum(1)).numpy()}

    return embed


def main(count):
    parts = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n") if len(part.split()) >= 5)
    paragraphs, embed, vectors = np.random.default_rng(0).permutation(list(parts))[:count].tolist(), embedder(), {}
    embed({"text": paragraphs[:32]})
    with scratch() as home:
        data = on_disk(datasets.Dataset.from_dict({"text": paragraphs}), home)

        def ours(folder):
            vectors["ours"] = dscache.cached_map(data, embed, per_row=True, cache_dir=folder, **BATCHES)["vector"][:]

        def stock(folder):
            vectors["stock"] = data.map(embed, cache_file_name=f"{folder}/stock.arrow", **BATCHES)["vector"][:]

        race(f"Embedding {len(data):,} paragraphs with `per_row`, cold", "1.8x", {"dscache": ours, "stock": stock}, 1)
    largest = np.abs(np.subtract(vectors["ours"], vectors["stock"])).max()
    print(f"| The largest difference in a vector | | {largest:.1e} | | under 1e-4 | |")


if __name__ == "__main__":
    if not importlib.util.find_spec("torch"):
        print("Skipped: install torch for this one.")
        sys.exit()
    datasets.disable_progress_bars()
    print(HEADER)
    with contextlib.redirect_stderr(io.StringIO()):
        main(int(sys.argv[1]) if sys.argv[1:] else None)
