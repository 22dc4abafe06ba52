"""Steps that store the rarer records: rows of batches, accepted rows, a plan, a remote and shards cut by content."""

import json
import os
import sys

from datasets import Dataset

import dscache

TEXTS = ["The owl", "and the cat", "naïve", "", "The owl", "went to sea", "a new row"]
LARGE = 1 << 14


def count(step):
    with open("calls.log", "a") as log:
        log.write(step + "\n")


def lengths(batch):
    count("lengths")
    return {"length": [len(text) for text in batch["text"]]}


def shout(row):
    count("shout")
    return {"loud": row["text"].upper()}


shout_as_it_was = shout


def shout(row):
    count("shout")
    text = row["text"]
    return {"loud": text.upper()}


def is_third(batch):
    count("is_third")
    return {"is_third": [n % 3 == 0 for n in batch["n"]]}


def drawn(row):
    count("drawn")
    return {"drawn": os.urandom(4).hex() + row["text"]}


def texts(numbers):
    return Dataset.from_dict({"text": [TEXTS[n] for n in numbers]})


def per_row(numbers):
    return dscache.cached_map(texts(numbers), lengths, batched=True, batch_size=4, per_row=True)["length"][:]


def accepted(numbers):
    return dscache.cached_map(texts(numbers), shout)["loud"][:]


def planned(extra):
    data = Dataset.from_dict({"n": list(range(LARGE + extra))})
    return sum(dscache.cached_map(data, is_third, batched=True, batch_size=1024)["is_third"][:])


def shared(numbers, **options):
    dscache.set_remote("remote")
    try:
        return dscache.cached_map(texts(numbers), drawn, **options)["drawn"][:]
    finally:
        dscache.set_remote(None)


def saved(numbers):
    data = Dataset.from_dict({"n": numbers, "text": [f"{n} " * 40 for n in numbers]})
    return dscache.save_to_disk(data, "saved", max_shard_size=1500)["n"][:]


def write():
    numbers = list(range(6))
    per_row(numbers)
    dscache.cached_map(texts(numbers), shout_as_it_was)
    token = dscache.explain(texts(numbers), shout).accept_token
    dscache.cached_map(texts(numbers), shout, accept=token)
    planned(0)
    saved(list(range(48)))
    shared(numbers, cache_dir="another-machine")
    return shared(numbers, cache_dir="another-machine", mode="refresh")


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))
    print(json.dumps([result, dscache.history()[-1].status]))
