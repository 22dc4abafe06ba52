"""First runs on photos and audio, beside stock `datasets`, a DataLoader with workers and Daft.

    python benchmarks/media.py [NAME ...]

Each figure is the median of a few tries. Daft is measured where it is installed, as by the extra `bench`, and the
DataLoader and the models where torch is. The models are downloaded from the Hub.
"""

import importlib.util
import os
import time

import numpy as np
import PIL.Image
from common import cold, main, race, timed
from datasets import Audio, Dataset, Image

os.environ.update(DO_NOT_TRACK="1", DAFT_ANALYTICS_ENABLED="0", DAFT_PROGRESS_BAR="0", HF_HUB_DISABLE_TELEMETRY="1")
PHOTOS, BATCH = 192, 16
SIZE = (1632, 1224)


def photos(folder, count=PHOTOS):
    """JPEGs of 2 megapixels and about 600 kB: smooth fields of colour, which compress as photos do."""
    paths = [f"{folder}/{number}.jpg" for number in range(count)]
    field = np.random.default_rng(0).integers(0, 255, (150 + count, 200, 3), np.uint8)
    for number, path in enumerate(paths):
        PIL.Image.fromarray(field[number : number + 150]).resize(SIZE, PIL.Image.BILINEAR).save(path, quality=90)
    return Dataset.from_dict({"image": paths}).cast_column("image", Image()), paths


def corner(row):
    return {"corner": row["image"].getpixel((0, 0))[0]}


def with_loader(data, function, batch_size):
    """The usual way out of `map`: workers decode, and the main process calls the function."""
    from torch.utils.data import DataLoader

    loader = DataLoader(data, batch_size, num_workers=2, collate_fn=list if batch_size else dict)
    if batch_size is None:
        return lambda _: [function(row) for row in loader]
    return lambda _: [function({"image": [row["image"] for row in rows]}) for rows in loader]


def with_daft(paths, function, batch_size):
    import daft

    def per_batch(pixels):
        return function({"image": [PIL.Image.fromarray(one) for one in pixels.to_pylist()]})["corner"]

    kind = daft.DataType.int64()
    if batch_size is None:
        apply = daft.func(lambda pixels: int(pixels[0, 0, 0]), return_dtype=kind)
    else:
        apply = daft.func.batch(return_dtype=kind, batch_size=batch_size)(per_batch)
    images = daft.functions.decode_image(daft.functions.download(daft.col("path")))
    return lambda _: daft.from_pydict({"path": paths}).select(apply(images)).collect()


def beside_others(data, paths, function, batch_size=None):
    sides = cold(data, function, **{"batched": True, "batch_size": batch_size} if batch_size else {})
    if importlib.util.find_spec("torch"):
        sides["DataLoader"] = with_loader(data, function, batch_size)
    if importlib.util.find_spec("daft"):
        sides["Daft"] = with_daft(paths, function, batch_size)
    return sides


def light(home):
    race("A light function on 2-megapixel JPEGs", "1.3x", beside_others(*photos(home), corner))


def device(home):
    data, paths = photos(home)
    seconds = min(timed(data.__getitem__, slice(BATCH)) for _ in range(5))

    def on_device(batch):
        corners = [image.getpixel((0, 0))[0] for image in batch["image"]]
        time.sleep(seconds)
        return {"corner": corners}

    sides = beside_others(data, paths, on_device, BATCH)
    race("Batches of them for a device that takes as long as decoding (a sleep)", "1.5x", sides)


def model(home):
    import torch
    from transformers import AutoModel

    network = AutoModel.from_pretrained("microsoft/resnet-50").eval()

    def embed(batch):
        pixels = np.stack([image.resize((224, 224), reducing_gap=2) for image in batch["image"]])
        with torch.no_grad():
            return {"vector": network(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).pooler_output.flatten(1).numpy()}

    race("ResNet-50 on them, on the CPU", "1x", cold(photos(home, 96)[0], embed, batched=True, batch_size=BATCH))


def whisper(home):
    import soundfile
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    paths, noise = [f"{home}/{number}.mp3" for number in range(100)], np.random.default_rng(0)
    for path in paths:
        soundfile.write(path, noise.uniform(-0.3, 0.3, 10 * 48_000), 48_000)

    def features(row):
        return {"input_features": extract(row["audio"]["array"], sampling_rate=16_000).input_features[0]}

    data = Dataset.from_dict({"audio": paths}).cast_column("audio", Audio(sampling_rate=16_000))
    race("Whisper's feature extractor on MP3s of 10 s", "1x", cold(data, features))


if __name__ == "__main__":
    main([light, device, *([model, whisper] if importlib.util.find_spec("torch") else [])])
