import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.once
def test_kills_races_and_damage_give_no_wrong_result_and_no_hang():
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "stress.py", "5"], capture_output=True, text=True
    )
    assert done.stdout.endswith("0 wrong, 0 hung, 0 failed\n"), done.stdout + done.stderr
