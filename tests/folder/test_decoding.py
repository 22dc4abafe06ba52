"""Real audio and video go through a load, a step and a save, and torchcodec decodes them."""

import pytest
from datasets import Audio, Video
from support import called, calls, last

from dscache import cached_map, from_folder, save_to_disk

pytestmark = pytest.mark.loads_torch


@pytest.fixture
def talks(folder):
    """Two talks, of one and two seconds, each as a recording and as a film."""
    try:
        import torch
        from torchcodec.encoders import AudioEncoder, VideoEncoder
    except (ImportError, OSError, RuntimeError):
        pytest.skip("torchcodec does not load")
    root = folder({"metadata.tsv": "file_name\tfilm_file_name\n1.mp3\t1.mp4\n2.flac\t2.mp4\n"})
    for seconds, ending in ((1, "mp3"), (2, "flac")):
        tone = torch.sin(torch.arange(16_000 * seconds) / 5)[None] / 2
        AudioEncoder(tone, sample_rate=16_000).to_file(root / f"{seconds}.{ending}")
        VideoEncoder(torch.zeros((4 * seconds, 3, 32, 32), dtype=torch.uint8), frame_rate=4).to_file(
            root / f"{seconds}.mp4"
        )
    return root


def measure(row):
    called()
    return {"seconds": round(row["audio"].get_all_samples().duration_seconds), "frames": len(row["film"])}


def test_both_decode_in_a_step_and_from_a_save_that_then_hits(talks, tmp_path):
    loaded = from_folder(talks, check_media=True)
    assert (loaded.features["audio"], loaded.features["film"]) == (Audio(), Video())
    assert cached_map(loaded, measure).select_columns(["seconds", "frames"])[:] == {"seconds": [1, 2], "frames": [4, 8]}
    saved = save_to_disk(loaded, tmp_path / "saved")
    talks.rename(tmp_path / "gone")
    assert saved[1]["film"][7].shape == (3, 32, 32) and saved[1]["audio"]["array"].shape == (32_000,)
    assert cached_map(saved, measure)["frames"][:] == [4, 8] and calls() == 2


def test_a_check_decodes_each_file_as_its_own_kind(talks):
    (talks / "2.mp4").write_bytes((talks / "2.flac").read_bytes())
    assert from_folder(talks, check_media=True, on_error="skip")["file_name"][:] == ["1.mp3"]
    assert "2.mp4 does not decode" in str(last().failures[0])
