"""The verdicts of scripts/gpu_checks.py."""

import os
import time

import pytest
from gpu_checks import Check, run

TABLE = "import sys; open(sys.argv[1], 'w').write(',peak\\n4-bit,20')"


@pytest.mark.parametrize(
    ("code", "limit", "seconds", "verdict"),
    [
        ("print('3 passed')", None, 60, "passed"),
        ("print('1 skipped')", None, 60, "skipped"),
        ("print('3 passed'); raise SystemExit(1)", None, 60, "FAILED"),
        (TABLE, None, 60, "measured"),
        (TABLE, ("peak", 22), 60, "passed"),
        (TABLE, ("peak", 19), 60, "FAILED"),
        ("import time; time.sleep(60)", None, 0.2, "stopped: out of time"),
        ("print('3 passed')", None, 0, "not run: out of time"),
    ],
)
def test_a_check_passes_only_if_it_ran_and_kept_its_limit(tmp_path, code, limit, seconds, verdict):
    table = tmp_path / "table.csv"
    check = Check("A check", ["-c", code, str(table)], limit)
    assert run(check, table, time.monotonic() + seconds, dict(os.environ))[0] == verdict
