"""TRL's trainers get stock's data through dscache, and pay only for what has changed."""

import importlib.util
import json
import os

import pytest
from support import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.once,
    pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="trl is not installed"),
]
SCRIPT = """
import json, sys
from pathlib import Path

import dscache, torch, trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig, PreTrainedTokenizerFast

process = int(sys.argv[1])
torch.manual_seed(process)


def new_tokenizer():
    words = ["<unk>", "</s>", "old", "new", "ask", "good", "bad", "user", "assistant", *map(str, range(40))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return tokenizer


def new_model(kind=AutoModelForCausalLM):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return kind.from_config(LlamaConfig(vocab_size=64, num_labels=1, **sizes))


def formatting_func(row):
    return Path("template.txt").read_text().format(row["question"])


def question(n):
    return {"question": f"ask {n}"}


def pair(n):
    return {"prompt": f"ask {n}", "chosen": f" good {n}", "rejected": f" bad {n}"}


def chat(n):
    return {key: [{"role": "user" if key == "prompt" else "assistant", "content": it}] for key, it in pair(n).items()}


def completion(n):
    return {"prompt": chat(n)["prompt"], "completion": chat(n)["chosen"]}


CASES = {
    "sft": ("SFT", question, {}),
    "packed": ("SFT", lambda n: question(n + 20), {"packing": True}),
    "completion": ("SFT", completion, {"dataset_num_proc": 2}),
    "dpo": ("DPO", pair, {}),
    "chat": ("DPO", chat, {}),
    "ref": ("DPO", lambda n: pair(n + 20), {"precompute_ref_log_probs": True}),
    "reward": ("Reward", pair, {}),
    "kto": ("KTO", pair, {}),
}


def prepare(case, rows):
    kind, row, settings = CASES[case]
    common = {"learning_rate": 1e-5 * process, "max_length": 16, "use_cpu": True, "bf16": False, "report_to": []}
    args = getattr(trl, kind + "Config")(f"run-{process}", **common, **settings)
    more = {"formatting_func": formatting_func} if case in ("sft", "packed") else {}
    more |= {"ref_model": reference} if kind in ("DPO", "KTO") else {}
    trainer = getattr(trl, kind + "Trainer")(
        new_model(AutoModelForSequenceClassification if kind == "Reward" else AutoModelForCausalLM),
        args=args,
        train_dataset=Dataset.from_list([row(n) for n in range(rows)]),
        eval_dataset=Dataset.from_list([row(n) for n in (18, 19)]),
        processing_class=new_tokenizer(),
        **more,
    )
    return [(data.features, data.format, data.to_list()) for data in (trainer.train_dataset, trainer.eval_dataset)]


def compare(case, rows):
    before = len(dscache.history())
    dscache.enable()
    ours = prepare(case, rows)
    dscache.disable()
    assert ours == prepare(case, rows), case
    return [[it.name, it.status, it.rows_computed, str(it)] for it in dscache.history()[before:]]


if __name__ == "__main__":
    reference = new_model()
    Path("template.txt").write_text("old {} ")
    found = {"same": {case: compare(case, 10) for case in CASES}}
    if process == 2:
        found["more"] = {case: compare(case, 13) for case in CASES}
        Path("template.txt").write_text("new {} ")
        found["edited"] = {case: compare(case, 13) for case in ("sft", "packed")}
    Path("found.json").write_text(json.dumps(found))
"""
BY_BATCH = ("pack_bfd", "add_ref_logps", "unpair_row", "add_kl_completion_ids")


@pytest.mark.timeout(600)
def test_trainers_hit_in_a_new_process_add_rows_and_see_an_edited_template(tmp_path):
    def stories(process):
        own_path = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}  # transformers would import our `kernels`.
        run(tmp_path, SCRIPT, process, fresh=True, env=own_path)
        return json.loads((tmp_path / "found.json").read_text())

    first, second = stories(1), stories(2)
    labels = [name for name, *_ in first["same"]["sft"]]
    assert labels[:3] == ["SFTTrainer: formatting_func", "SFTTrainer: add_eos", "SFTTrainer: tokenize_fn"]
    assert all("first run" in verdict for *_, verdict in first["same"]["dpo"])
    for case, steps in second["same"].items():
        assert len(steps) == len(first["same"][case]) > 2
        assert all(status == "hit" for name, status, *_ in steps if "ref_logps" not in name), steps
    for case, steps in second["more"].items():
        computed = {rows for name, _, rows, _ in steps if not name.endswith(BY_BATCH)}
        assert computed == ({0, 3, 6} if case == "kto" else {0, 3}), steps  # KTO makes two rows of each pair.
    for steps in second["edited"].values():
        assert steps[0][1:3] == ["miss", 13]
        assert "template.txt changed" in steps[0][3]
