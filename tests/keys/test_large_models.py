"""Models that are spread over devices or have 8-bit weights are cached, and count by all their weights."""

import shutil

import pytest
from keys.verdicts import state_in
from support import last, numbers

from dscache import cached_map

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("code")]  # It has a working folder of its own.
DATA = numbers(3)


def dispatched(seed, _):
    accelerate, torch = map(pytest.importorskip, ("accelerate", "torch"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 8)).eval()
    model[2].weight = model[0].weight
    model[1].weight.data *= seed  # Only the disk has this.
    shutil.rmtree("offloaded", ignore_errors=True)  # accelerate would keep the weights that are there.
    model = accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "cpu"}, offload_dir="offloaded")
    return lambda row: {"score": model(torch.tensor([row["n"]])).sum().item()}


def eight_bit(seed, threshold):
    bitsandbytes, torch = map(pytest.importorskip, ("bitsandbytes", "torch"))
    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=threshold)
    layer.weight.data *= seed  # Doubling them changes only their scales.
    layer = layer.to("cpu").eval()
    return lambda row: {"score": layer(torch.arange(64.0)[None] * row["n"] / 10).sum().item()}


@pytest.mark.parametrize(("load", "threshold"), [(dispatched, 0), (eight_bit, 0.0), (eight_bit, 6.0)])
def test_a_model_hits_after_use_and_misses_with_other_weights(load, threshold):
    fn = load(1, threshold)
    cached_map(DATA, fn)
    assert not state_in(last())
    tried = load(1, threshold)
    tried({"n": 2})
    for function in (fn, tried, load(1, threshold)):
        cached_map(DATA, function)
        assert last().status == "hit"
    other = load(2, threshold)
    assert cached_map(DATA, other)["score"][:] == pytest.approx([other(row)["score"] for row in DATA])
    assert last().status == "miss"


def test_an_accelerator_counts_only_by_what_is_read_from_it():
    accelerate, torch = map(pytest.importorskip, ("accelerate", "torch"))

    def status(folder, read):
        accelerator = accelerate.Accelerator(project_dir=folder)
        functions = {
            "device": lambda row: {"m": torch.ones(1).to(accelerator.device).item()},
            "folder": lambda row: {"m": accelerator.project_dir},
        }
        cached_map(DATA, functions[read])
        return last().status

    assert [status(folder, "device") for folder in "ab"] == ["miss", "hit"]
    assert [status(folder, "folder") for folder in "ab"] == ["miss", "miss"]


def test_a_model_card_beside_a_tokenizer_that_the_step_loads_changes_nothing(code):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"row": 0}, unk_token="row"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("model")
    text = """
    from transformers import PreTrainedTokenizerFast
    def fn(row):
        return {"ids": PreTrainedTokenizerFast.from_pretrained("model").encode(row["text"])}
    """
    statuses = []
    for name in ("notes.txt", "README.md", "tekken.json.old"):
        code.write(f"model/{name}", "")
        cached_map(DATA, code.load(text).fn)
        statuses.append(last().status)
    assert statuses == ["miss", "hit", "miss"]
