"""Where downloads and compiled kernels are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("KGTRAIN_CACHE"):
        return Path(chosen)
    import platformdirs  # which `benchmarks/gpu.sh` can so do without

    return Path(platformdirs.user_cache_dir("kgtrain"))
