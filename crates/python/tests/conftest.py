import subprocess
import sys

import pytest


@pytest.fixture
def run_python():
    """Runs a program in a process of its own, and returns what it prints."""

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=300, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
