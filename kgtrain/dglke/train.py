"""`dglke_train`."""

import argparse
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from kgtrain.cli.entry import as_rank, command
from kgtrain.cli.flags import given
from kgtrain.config.compatibility import unused_flags
from kgtrain.config.recipes import Plan, arranged, resolve
from kgtrain.config.settings import SECTIONS, Settings
from kgtrain.core.errors import log, require, warn
from kgtrain.core.launcher import is_rank
from kgtrain.dglke.flags import Parser, add_run_flags, check_data
from kgtrain.training.request import LaunchedJob


def parse(argv: Sequence[str] | None, launched: int = 0) -> tuple[argparse.Namespace, Settings]:
    """`launched` is for a job that is yet to be started, with so many ranks on each host."""
    example = "--model_name ComplEx --dataset FB15k --max_step 1000 -adv --test"
    parser = Parser("dglke_train", "Train a model, with DGL-KE's flags.", example, SECTIONS)
    add_run_flags(parser, "process")
    flags = parser.parse_args(argv)
    check_data(flags)
    require(0 <= flags.max_step < 2**50, f"--max_step cannot be {flags.max_step}")
    typed = given(flags, SECTIONS)
    values = arranged(typed, shards=False, launched=launched)
    total = flags.max_step * max(1, values.get("num_proc", 1))
    settings = resolve("dglke", {**values, "steps": total}).settings
    if flags.no_save_emb:
        unused = vars(settings.saving).keys() & typed.keys() - {"checkpoints"}
        warn([f"--{name} has no effect with --no_save_emb" for name in sorted(unused)])
    if not is_rank():  # whose number is yet to be set
        warn(unused_flags(settings, typed))
    return flags, settings


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_train"):
        start = monotonic()
        flags, settings = parse(argv)
        train = partial(_train, flags, settings, start)
        if not is_rank():
            return train(None)
        from kgtrain.dglke.data import data_paths

        common = vars(flags) | {"data_path": None, "save_path": None}  # which may differ
        as_rank("dglke_train", common, data_paths(flags), ([], None), train)


def _train(
    flags: argparse.Namespace, settings: Settings, start: float, job: LaunchedJob | None
) -> None:
    from kgtrain.dglke.data import read_data
    from kgtrain.dglke.folder import MAPPINGS, new_run_folder
    from kgtrain.dglke.outputs import TrainingLog, print_sizes
    from kgtrain.dglke.partition_files import read_partition_book
    from kgtrain.inference.ranking import check_gpus
    from kgtrain.training.checkpoints import RunState
    from kgtrain.training.preflight import within_memory
    from kgtrain.training.progress import Bar
    from kgtrain.training.run_folder import RunFolder
    from kgtrain.training.trainer import Trainer

    if job:
        launched = job.settings(vars(flags))
        settings = settings.changed(**launched, steps=flags.max_step * launched["num_proc"])
        warn(unused_flags(settings, given(flags, SECTIONS)))
    check_gpus(settings.compute)
    graph, mappings = read_data(flags, settings.loss.has_edge_importance)
    if settings.shards.sharded:
        cut = Path(flags.data_path, flags.dataset)
        graph = replace(graph, parts=read_partition_book(cut, len(graph.entities)))
        if graph.parts is not None:
            log.info(f"Entities are placed by the partition in {cut}.")
    if not job:
        settings = within_memory(settings, graph, (), is_kept=True)
    evaluates = settings.validation.valid or settings.train.test
    print_sizes(graph, ["train", "valid", "test"] if evaluates else ["train"])

    origin = {
        "data": os.path.abspath(flags.data_path),
        "recipe": "dglke",
        "fingerprints": graph.fingerprints(),
        "dglke": vars(flags) | dict(zip(MAPPINGS, mappings, strict=True)),
    }
    state = RunState(Plan(settings), origin)

    def make_folder() -> RunFolder:
        parent, name = Path(flags.save_path), settings.model.model_name
        return RunFolder(new_run_folder(parent, name, flags.dataset))

    with closing(Bar()) as bar:
        trainer = Trainer(graph, state, TrainingLog(bar, start), start, job.ranks if job else None)
        trainer.run(None if flags.no_save_emb else make_folder)


if __name__ == "__main__":
    main()
