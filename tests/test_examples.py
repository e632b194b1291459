import subprocess
import sys

import canonrep
from fuzz.builds import ROOT


def test_example_trainer_learns_and_stores_its_reports(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "train.py", tmp_path], check=True)
    reports = [canonrep.validate(path.read_bytes()) for path in tmp_path.glob("*.json")]
    losses = {report["step"]: report["loss"] for report in reports}
    assert sorted(losses) == [10, 20, 30, 40, 50, 60]
    assert losses[60] < losses[10]
