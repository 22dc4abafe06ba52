import json
import os
from pathlib import Path

MODEL = None


def count(step):
    with open("calls.log", "a") as log:
        log.write(step + "\n")


def model():
    global MODEL
    if MODEL is None:
        MODEL = json.loads(Path("model.json").read_text())
    return MODEL


def stop_words():
    return Path("stop-words.txt").read_text().split()


def settings():
    return [os.environ.get("PIPELINE_LANGUAGE", "en"), Path("absent.txt").exists(), len(os.listdir("notes"))]
