"""Workers forked from a process that has the libraries loaded, which spares each some seconds."""

import os
from multiprocessing.context import ForkServerContext, ForkServerProcess

_LOADED = [
    "kgtrain.distributed.gloo",
    "kgtrain.storage.staged",
    "kgtrain.data.dgl_edges",
    "kgtrain.training.trainer",
    "kgtrain.heads.text.steps",
    "tests.loaded",
    "pandas",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
]


class Worker(ForkServerProcess):
    """It has its parent's environment, as a spawned one would."""

    def start(self):
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


class Context(ForkServerContext):
    Process = Worker


def context(method):
    assert method == "spawn"
    (own := Context()).set_forkserver_preload(_LOADED)
    return own
