import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.once
@pytest.mark.thorough
def test_signals_races_and_damage_leave_nothing_wrong_lost_or_hung():
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "stress.py", "10"], capture_output=True, text=True
    )
    assert done.stdout.endswith("0 wrong, 0 lost, 0 hung, 0 failed, 0 left behind\n"), done.stdout + done.stderr
