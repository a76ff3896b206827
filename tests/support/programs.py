"""Programs that some tests need besides Python."""

import os
import shutil

import pytest


def require_programs(*names):
    """Skips where a program is missing, except in CI, which installs them all."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {', '.join(missing)}")
