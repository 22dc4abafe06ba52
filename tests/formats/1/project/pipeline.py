"""A project with one step of each kind. Its arguments are the numbers of the rows to use."""

import json
import os
import sys
from pathlib import Path

import helpers
from datasets import Dataset, DatasetDict, Image

import dscache

TEXTS = ["The owl", "and the cat", "naïve", "", "The owl", "went to sea", "a new row"]


def row_wise(row):
    helpers.count("row_wise")
    return {"upper": row["text"].upper(), "share": row["n"] / 2 if row["n"] % 2 else 1}


def batched(batch):
    helpers.count("batched")
    return {"word": [word for text in batch["text"] for word in text.split()]}


def is_even(row):
    helpers.count("is_even")
    return row["n"] % 2 == 0


def generate(stops):
    for stop in stops:
        helpers.count("generate")
        yield from ({"stop": stop, "n": n} for n in range(stop))


def shared_file(row):
    helpers.count("shared_file")
    return {"kept": [word for word in row["text"].lower().split() if word not in helpers.stop_words()]}


def own_file(row):
    helpers.count("own_file")
    return {"note": Path("notes", f"{row['n'] % 6}.txt").read_text()}


def surroundings(row):
    helpers.count("surroundings")
    return {"seen": f"{row['n']} {helpers.settings()}"}


def lazy_model(row):
    helpers.count("lazy_model")
    return {"score": row["n"] * helpers.model()["weight"]}


def refreshed(row):
    helpers.count("refreshed")
    return {"draw": f"{row['n']} {os.urandom(4).hex()}"}


def in_workers(row, index):
    helpers.count("in_workers")
    return {"at": [index, row["n"]]}


def by_split(row, split):
    helpers.count("by_split")
    return {"place": f"{split} {row['n']}"}


def picture(row):
    helpers.count("picture")
    return {"image": {"bytes": bytes([row["n"]]) * 8, "path": f"{row['n']}.png"}}


def main(numbers):
    data = Dataset.from_dict({"n": numbers, "text": [TEXTS[n] for n in numbers]})
    if os.environ.get("PIPELINE_REFRESH"):
        dscache.cached_map(data, refreshed)
        dscache.cached_map(data, refreshed, mode="refresh")
    in_order = data.select(sorted(range(len(numbers)), key=numbers.__getitem__))
    results = {
        "batched": dscache.cached_map(data, batched, batched=True, batch_size=2, remove_columns=["n", "text"]),
        "is_even": dscache.cached_filter(data, is_even),
        "generate": dscache.from_generator(generate, gen_kwargs={"stops": [1, 3]}),
        "in_workers": dscache.cached_map(in_order, in_workers, with_indices=True, num_proc=2),
        "by_split": dscache.cached_map(DatasetDict(train=data, test=data), by_split, with_split=True)["test"],
    }
    for function in (row_wise, shared_file, own_file, surroundings, lazy_model, refreshed):
        results[function.__name__] = dscache.cached_map(data, function)
    pictures = dscache.cached_map(data, picture).to_list()  # In memory, since files are told apart by their times.
    pictures = Dataset.from_list(pictures).cast_column("image", Image(decode=False))
    saved = dscache.save_to_disk(pictures, "saved", num_shards=2)
    rows = {name: result.to_list() for name, result in results.items()}
    rows["saved"] = [{"n": row["n"], "image": row["image"]["bytes"].hex()} for row in saved]
    print(json.dumps({"rows": rows, "verdicts": [[report.name, report.status] for report in dscache.history()]}))


if __name__ == "__main__":
    main([int(number) for number in sys.argv[1:]])
