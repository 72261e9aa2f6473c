"""Where downloads and compiled kernels are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("KGTRAIN_CACHE") or platformdirs.user_cache_dir("kgtrain"))
