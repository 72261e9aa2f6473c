"""`dglke_train`."""

import argparse
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from kgtrain.actions import dglke_data
from kgtrain.actions.request import Job
from kgtrain.cli.as_rank import as_rank
from kgtrain.cli.dglke import flags as dglke_flags
from kgtrain.cli.entry import command
from kgtrain.cli.flags import given
from kgtrain.errors import KgtrainError, log, warn
from kgtrain.idle import idle_notes
from kgtrain.launcher import is_rank
from kgtrain.options import TrainSettings
from kgtrain.recipes.devices import arranged
from kgtrain.recipes.resolve import Plan, resolve
from kgtrain.settings import SECTIONS, Settings


def parse(argv: Sequence[str] | None, launched: int = 0) -> tuple[argparse.Namespace, Settings]:
    """`launched` is for a job that is yet to be started, with so many ranks on each host."""
    example = "--model_name ComplEx --dataset FB15k --max_step 1000 -adv --test"
    parser = dglke_flags.Parser(
        "dglke_train", "Train a model, with DGL-KE's flags.", example, SECTIONS
    )
    steps = TrainSettings().steps
    parser.add_argument("--max_step", type=int, default=steps, help=f"for each process [{steps}]")
    parser.add_argument("--save_path", default="ckpts", help="parent of the run folder [ckpts]")
    parser.add_argument("--no_save_emb", action="store_true", help="write no run folder")
    flags = parser.parse_args(argv)
    dglke_flags.check_data(flags)
    if not 0 <= flags.max_step < 2**50:
        raise KgtrainError(f"--max_step cannot be {flags.max_step}")
    typed = given(flags, SECTIONS)
    values = arranged(typed, shards=False, launched=launched)
    total = flags.max_step * max(1, values.get("num_proc", 1))
    settings = resolve("dglke", {**values, "steps": total}).settings
    if flags.no_save_emb:
        idle = vars(settings.saving).keys() & typed.keys() - {"checkpoints"}
        warn([f"--{name} has no effect with --no_save_emb" for name in sorted(idle)])
    if not is_rank():  # whose number is yet to be set
        warn(idle_notes(settings, typed))
    return flags, settings


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_train"):
        start = monotonic()
        flags, settings = parse(argv)
        if is_rank():
            common = vars(flags) | {"data_path": None, "save_path": None}  # which may differ
            files = dglke_data.data_files(flags)
            as_rank(
                "dglke_train", common, files, ([], None), partial(_train, flags, settings, start)
            )
        else:
            _train(flags, settings, start, None)


def _train(flags: argparse.Namespace, settings: Settings, start: float, job: Job | None) -> None:
    from kgtrain.actions.dglke_outputs import write_outputs
    from kgtrain.cli.dglke.log import TrainingLog, print_sizes
    from kgtrain.model import dglke_folder
    from kgtrain.model.partition_folder import read_partition_book
    from kgtrain.terminal.progress import Bar
    from kgtrain.training.checkpoints import RunState
    from kgtrain.training.events import Event, Saved
    from kgtrain.training.launch import train
    from kgtrain.training.preflight import check_gpus
    from kgtrain.training.run_folder import RunFolder

    if job:
        launched = job.settings(vars(flags))
        settings = settings.changed(**launched, steps=flags.max_step * launched["num_proc"])
        warn(idle_notes(settings, given(flags, SECTIONS)))
    check_gpus(settings.compute)
    graph, mappings = dglke_data.load_data(flags, settings.loss.has_edge_importance)
    if settings.shards.sharded:
        cut = Path(flags.data_path, flags.dataset)
        graph = replace(graph, parts=read_partition_book(cut, len(graph.entities)))
        if graph.parts is not None:
            log.info(f"Entities are placed by the partition in {cut}.")
    evaluates = settings.validation.valid or settings.train.test
    print_sizes(graph, ["train", "valid", "test"] if evaluates else ["train"])

    origin = {
        "data": os.path.abspath(flags.data_path),
        "recipe": "dglke",
        "fingerprints": graph.fingerprints(),
        "dglke": vars(flags) | dict(zip(dglke_folder.MAPPINGS, mappings, strict=True)),
    }
    state = RunState(Plan(settings), origin)

    def make_folder() -> RunFolder:
        parent, name = Path(flags.save_path), settings.model.model_name
        return RunFolder(dglke_folder.new_run_folder(parent, name, flags.dataset))

    with closing(Bar()) as bar:
        lines = TrainingLog(bar, start)

        def report(event: Event) -> None:
            if isinstance(event, Saved):
                write_outputs(state, graph, Path(event.folder))
            lines(event)

        folder = None if flags.no_save_emb else make_folder
        train(graph, state, folder, report, start, job.ranks if job else None)


if __name__ == "__main__":
    main()
