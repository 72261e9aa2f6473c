"""A run within another command, which shows only its bar and leaves no folder."""

import logging
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.config.reading import Reading
from kgtrain.core.errors import log
from kgtrain.data.graph import Graph
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import copy_model, load_model
from kgtrain.training import trainer
from kgtrain.training.progress import Bar
from kgtrain.training.request import Request


def trained(graph: Graph, flags: dict[str, Any], earlier: StoredModel | None = None) -> StoredModel:
    """From noise, or from an `earlier` model."""

    def is_of_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    thread = threading.get_ident()
    with tempfile.TemporaryDirectory(prefix="kgtrain-") as work:
        run, start = Path(work, "run"), Path(work, "earlier") if earlier else None
        if earlier and start:
            copy_model(earlier, start, overwrite=False)
        flags = {"checkpoints": False, "test": False, **flags}
        request = Request(graph, Reading(), flags, run, init_from=start)
        log.addFilter(is_of_others)
        try:
            with closing(Bar()) as bar:
                trainer.train(request, flags, time.monotonic(), lambda event, _: bar(event), None)
        finally:
            log.removeFilter(is_of_others)
        return replace(load_model(run), folder=None)  # whose open tables outlive their files
