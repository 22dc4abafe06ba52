import subprocess
import sys
from pathlib import Path


def test_racing_machines_outages_and_damage_give_no_wrong_or_repeated_result(s3_server, monkeypatch):
    monkeypatch.setenv("DSCACHE_TEST_S3_PORT", str(s3_server))
    script = Path(__file__).parents[2] / "stress_remote.py"
    done = subprocess.run([sys.executable, script, "1"], capture_output=True, text=True)
    assert done.stdout.endswith("0 wrong, 0 repeated, 0 hung, 0 failed\n"), done.stdout + done.stderr
