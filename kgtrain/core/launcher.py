"""Whether a launcher, such as torchrun, has started this process as a rank, and where it stands."""

import os

from kgtrain.core.errors import KgtrainError

worker_number = 0  # among the workers that kgtrain itself has started, which set it


def is_rank() -> bool:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return False
    # Some platforms set those for every job. Only torchrun has a use for a lone rank: a restart.
    return os.environ["WORLD_SIZE"] != "1" or "TORCHELASTIC_RUN_ID" in os.environ


def place_on_host() -> int:
    """This process's number among the workers of its host."""
    if not is_rank():
        return worker_number
    if not os.environ.get("LOCAL_RANK", "").isdecimal():
        raise KgtrainError("a rank takes its GPU by LOCAL_RANK, which the launcher has not set")
    return int(os.environ["LOCAL_RANK"])


def ranks_on_host() -> int:
    """How many the launcher has started here, or 0 if there is none or it does not say."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if is_rank() and count.isdecimal() else 0
