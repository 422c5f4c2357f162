"""The command line."""

# `--help` must not wait for torch or pandas.
__lazy_modules__ = [
    "rejectbench.bench",
    "rejectbench.bench.report.comment",
    "rejectbench.bench.report.comparison",
    "rejectbench.bench.report.pages",
    "rejectbench.bench.report.stored",
]

import contextlib
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from rejectbench.bench import commands
from rejectbench.bench.report.comment import comment
from rejectbench.bench.report.comparison import compare_runs
from rejectbench.bench.report.pages import rebuild
from rejectbench.bench.report.stored import read_run
from rejectbench.errors import BadInput, one_line

app = typer.Typer(
    help='An adversarial-robustness benchmark for classifiers that can say "I don\'t know".',
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TAKE_SEVERAL = ("--models", "--attacks", "--eps", "--plugin", "--device")
_DEFAULT_DATA = "builtin:mnist"
_BROKEN_PIPE_STATUS = 141  # as if by SIGPIPE
_MODEL_HELP = "A name, a glob or file.py:factory, with an optional operating point such as @98."


def _option(text: str, metavar: str | None = None) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar=metavar, show_default=False)


Texts = list[str] | None
Data = Annotated[
    str, _option("mnist (default), fashion-mnist, kmnist, cifar10, an .npz, a folder, or file.py:factory.", "NAME|PATH")
]
ClassNames = Annotated[Path | None, _option("The model's classes in label order, one on each line.", "FILE")]
Layout = Annotated[str | None, _option("The layout of images that your model expects. Default: NCHW.", "NCHW|NHWC")]
Plugins = Annotated[Texts, _option("Files that register models or attacks.", "FILE ...")]
Devices = Annotated[Texts, _option("cpu, cuda:0 cuda:1, or all. Default: every GPU, else the CPU.", "D ...")]
WorkerCount = Annotated[int | None, _option("Worker processes. Default: one for each GPU or core.", "N")]
Folder = Annotated[Path, typer.Argument(help="A results folder.")]


@app.command()
def run(
    size: Annotated[str, _option("quick (default, about five minutes), paper or full.", "SIZE")] = "quick",
    models: Annotated[Texts, _option(f"{_MODEL_HELP} Default: the whole benchmark.", "M ...")] = None,
    attacks: Annotated[
        Texts, _option("Names, foolbox:NAME or art:NAME, with optional :key=value,... settings.", "A ...")
    ] = None,
    samples: Annotated[
        int | None, _option("Use N test inputs: the first, unless they are ordered by class.", "N")
    ] = None,
    norm: Annotated[str | None, _option("The budget's norm.", "linf|l2")] = None,
    eps: Annotated[Texts, _option("Budgets on pixels in [0,1], such as 0.3 or 8/255.", "E ...")] = None,
    data: Data = _DEFAULT_DATA,
    class_names: ClassNames = None,
    layout: Layout = None,
    ambiguous: Annotated[
        str, _option("Ambiguous digits: stand-in (default), download, or a folder.", "SOURCE")
    ] = "stand-in",
    plugin: Plugins = None,
    device: Devices = None,
    workers: WorkerCount = None,
    cluster: Annotated[str | None, _option("Run the jobs on this Dask scheduler.", "ADDRESS")] = None,
    seed: Annotated[int, _option("The attacks' seed. Default: 0.", "S")] = 0,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train every model afresh.")] = False,
    evidence: Annotated[
        bool | None, _option("Keep the adversarial inputs for `verify`. Default: at --size quick.")
    ] = None,
    count_transfers: Annotated[
        bool, _option("Count other models' examples in the leaderboard. Default: yes; a baseline leaves them out.")
    ] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs, and stop.")] = False,
    out: Annotated[Path, _option("The results folder. Default: rejectbench-out.", "DIR")] = Path("rejectbench-out"),
) -> int:
    """Attack models, and write the records, tables and report."""
    options = commands.Options(size, attacks or (), samples, norm, eps or (), seed, ambiguous, count_transfers)
    setup = commands.Setup(data, plugin or [], device or [], workers, cluster, class_names, layout)
    keep = size == "quick" if evidence is None else evidence
    return commands.run(models or [], options, setup, out.expanduser(), retrain=retrain, evidence=keep, dry_run=dry_run)


@app.command("list")
def list_names(plugin: Plugins = None) -> int:
    """Show the registered models and attacks."""
    return commands.list_names(plugin or [])


@app.command()
def train(
    models: Annotated[
        list[str], typer.Argument(help="Registered names or globs; 'studies' is the papers' extra networks.")
    ],
    data: Data = _DEFAULT_DATA,
    class_names: ClassNames = None,
    layout: Layout = None,
    plugin: Plugins = None,
    device: Devices = None,
    workers: WorkerCount = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train even where weights are stored.")] = False,
    out: Annotated[Path | None, _option("Also save the weights here, with a lock file.", "DIR")] = None,
) -> int:
    """Train the models that have no stored weights for their recipe."""
    setup = commands.Setup(data, plugin or [], device or [], workers, class_names=class_names, layout=layout)
    return commands.train(models, setup, retrain, out and out.expanduser())


@app.command()
def check(
    models: Annotated[list[str], typer.Argument(help=_MODEL_HELP)],
    data: Data = _DEFAULT_DATA,
    class_names: ClassNames = None,
    layout: Layout = None,
    plugin: Plugins = None,
    device: Devices = None,
) -> int:
    """Say whether a model is wired up right."""
    return commands.check(
        models, commands.Setup(data, plugin or [], device or [], class_names=class_names, layout=layout)
    )


@app.command()
def compare(
    base: Folder,
    new: Folder,
    threshold: Annotated[
        float, typer.Option("--threshold", "--tolerance", help="The drop to tolerate, in percentage points.")
    ] = 0.0,
) -> int:
    """Print what changed between two runs, as markdown. Exits with 1 on a regression."""
    comparison = compare_runs(read_run(base.expanduser()), read_run(new.expanduser()), threshold)
    with contextlib.suppress(BrokenPipeError):  # the verdict stands even if nothing reads it
        print(comment(comparison))
    return int(comparison.regressed)


@app.command()
def verify(
    folder: Folder,
    data: Annotated[str | None, _option("Where the run's data is now.", "NAME|PATH")] = None,
    models: Annotated[Texts, _option("Where the run's model files are now.", "M ...")] = None,
    plugin: Plugins = None,
    device: Devices = None,
    png: Annotated[Path | None, _option("Also save the inputs here as PNG, kept adversarial at 8 bits.", "DIR")] = None,
) -> int:
    """Judge a run's stored adversarial inputs again. It loads the model files that the run named."""
    return commands.verify(
        folder.expanduser(),
        models or [],
        commands.Setup(data or "", plugin or [], device or []),
        png and png.expanduser(),
    )


@app.command()
def report(folder: Folder) -> int:
    """Rebuild a stored run's tables and figures, without attacking again."""
    print(rebuild(folder.expanduser()).summary)
    print(f"\nThe report is {folder / 'README.md'}")
    return 0


def main(arguments: list[str] | None = None) -> None:
    try:
        status = app(
            _spread(sys.argv[1:] if arguments is None else arguments) or ["--help"],
            "rejectbench",
            standalone_mode=False,
        )
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except SystemExit as error:  # typer exits with 1 on a closed pipe, and users' code may exit with anything
        status = _BROKEN_PIPE_STATUS if isinstance(error.__context__, BrokenPipeError) else 2
        if status == 2:
            print(f"Error: a model, a data set or a plug-in called sys.exit({error.code!r}).", file=sys.stderr)
    except Exception as error:
        if os.environ.get("REJECTBENCH_DEBUG"):
            traceback.print_exc()
        usage_message = getattr(error, "format_message", None)  # typer's own errors have one
        print(f"Error: {one_line(BadInput(usage_message()) if usage_message else error)}", file=sys.stderr)
        status = 2
    if status == 130:
        print("Stopped. Run the same command to go on from the cached jobs.", file=sys.stderr)
    try:
        sys.stdout.flush()
    except BrokenPipeError:  # Python would flush again on exit, and replace the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _spread(arguments: list[str]) -> list[str]:
    """`--eps 0.1 0.3` as `--eps 0.1 --eps 0.3`, which is how typer takes several values."""
    spread: list[str] = []
    option = None
    for argument in arguments:
        if re.match(r"--|-h$", argument):
            option = argument.partition("=")[0]
        elif option in _TAKE_SEVERAL and spread[-1] != option:
            spread.append(option)
        spread.append(argument)
    return spread
