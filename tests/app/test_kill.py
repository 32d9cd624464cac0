"""scripts/kill_test.py, with a small number of kills."""

import subprocess
import sys

from tests.support import ROOT


def test_run_killed_at_random_times_matches_uninterrupted_run():
    command = [sys.executable, ROOT / "scripts/kill_test.py", "--kills", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "4 kills (preparing" in result.stdout and "saving" in result.stdout
