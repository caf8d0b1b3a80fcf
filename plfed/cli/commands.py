"""The commands: Lightning's command line parses one command's options, makes its objects and calls it."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.cli import LightningCLI

from plfed import __version__, study
from plfed.callbacks.base import Mode
from plfed.callbacks.reporting import print_scores
from plfed.cli.adapting import Adaptation, reopen
from plfed.cli.parser import Parser, UsageError, options_of
from plfed.cli.settings import DEFAULT_CLASSES, Settings, add_run_arguments
from plfed.cli.stored import Trust, implied_config, run_folder_of, run_in_study
from plfed.cli.usage import COMMANDS, choose_command
from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.data.overview import show_partition
from plfed.export import export_adapters, export_models, load_export, write_predictions
from plfed.export.models import MANIFEST
from plfed.export.predictions import write_rows
from plfed.runs.folder import locked
from plfed.sites import joining, protocol, serving
from plfed.study.holdings import write_class_counts
from plfed.trainer import FederatedTrainer
from plfed.utils.checks import import_extra

_OF_A_RUN = ("--ckpt_path", "--model", "--data", "--algorithm")


class FederatedCLI(LightningCLI):
    """``LightningCLI`` with the groups model, data, algorithm, trainer, optimizer and lr_scheduler.

    Each command is the method of its name, whose arguments are its own options.

    Attributes:
        scores: What ``fit``, ``validate``, ``test`` or ``adapt`` scored.
        failed: Whether ``compare`` had to leave a failed run out of its table, or ``check`` found a fault.
    """

    model: ClientModule
    datamodule: FederatedDataModule
    trainer: FederatedTrainer  # type: ignore[assignment]

    def __init__(self, args: list[str] | None = None) -> None:
        args = sys.argv[1:] if args is None else args
        self.scores: dict[str, float] = {}
        self.failed = False
        self._command = choose_command(args)  # Only its parser is built, as each takes a while.
        args = run_in_study(args[1:]) if self._command == "export" else args[1:]
        # Without `run`, as Lightning's subcommands are methods of its Trainer.
        super().__init__(parser_class=Parser, args=args, run=False, load_from_checkpoint_support=False)
        self.subcommand = self._command
        getattr(self, self._command)(**{name: self.config[name] for name in self._own_options})

    def setup_parser(self, *_: Any, **__: Any) -> None:
        about = {"prog": f"plfed {self._command}", "description": COMMANDS[self._command]}
        self._has_run = self._command not in ("report", "check", "kits", "audit")
        self.parser = self.init_parser(**about, dump_header=None) if self._has_run else Parser(**about)
        self._own_options = self.parser.add_method_arguments(
            type(self), self._command, as_group=False, as_positional=self._command in ("report", "audit")
        )
        if self._has_run:
            add_run_arguments(self.parser)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self._args, args = args, [*implied_config(self._command, args), *args]
        self._trust = Trust(self._command, args if self._has_run else [])
        try:
            with self._trust.guard(self._trust.distrusts_config):
                self.config = parser.resolve([*DEFAULT_CLASSES, *args] if self._has_run else args)
        except UsageError as error:
            parser.exit(2, f"Error: {error} See `{parser.prog} --help`.\n")
        self.config["seed_everything"] = False  # `--trainer.seed` is the only seed.
        if self.config.get("ckpt_path") and self.config.trainer.run_dir is None:
            self.config.trainer.run_dir = run_folder_of(self.config.get("config") or ())

    def instantiate_classes(self) -> None:
        if self._has_run:
            self.settings = Settings(self.config)
            with self._trust.guard(self._trust.distrusts_config):
                self._trust.check(self.settings)
                self._parts = self.settings.instantiate()
            self.model, self.datamodule, self.algorithm, self.trainer = self._parts

    def fit(self, ckpt_path: str | None = None) -> None:
        """Train, then score the test data.

        Args:
            ckpt_path: A checkpoint to continue from: a path, or last, which starts afresh if there is none yet.
        """
        self.scores = self.trainer.fit(self.model, self.datamodule, self.algorithm, ckpt_path)
        if self.datamodule.clients.test:
            self.scores |= self.trainer.test(verbose=False)
        if self.trainer.is_global_zero and self.trainer.run_dir is not None:
            write_class_counts(self.datamodule, self.trainer.run_dir)
        if self.trainer.is_global_zero and self.scores:
            print_scores(self.scores, f"{type(self.algorithm).__name__} after round {self.trainer.current_round}")

    def validate(self, ckpt_path: str = "last") -> None:
        """Score a run on the validation data.

        Args:
            ckpt_path: A checkpoint's path, best or last.
        """
        self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
        self.scores = self.trainer.validate()

    def test(self, ckpt_path: str = "last") -> None:
        """Score a run on the test data.

        Args:
            ckpt_path: A checkpoint's path, best or last.
        """
        self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
        self.scores = self.trainer.test()

    def partition(self, output: Path | None = None) -> None:
        """Show who holds what, without training.

        Args:
            output: An image file to draw the partition in, or a folder for the figure and the partition itself.
        """
        self.datamodule.seed = self.trainer.seed
        show_partition(self.datamodule, output)

    def compare(
        self,
        algorithms: list[str | dict] | str | None = None,  # In a dict of Any, the parser would expand each class_path.
        seeds: list[int] | int | None = None,
        grid: dict | None = None,
        output: Path | None = None,
        metric: list[str] | str | None = None,
        jobs: int = 1,
        shard: str | None = None,
        folds: int | None = None,
        select: Literal["last", "best"] = "last",
        search: dict | None = None,
        trials: int | None = None,
        vary: dict | None = None,
        baseline: str | None = None,
        target: float | None = None,
        mode: Mode = None,
        dry_run: bool = False,
    ) -> None:
        """Run algorithms over seeds and settings, and tabulate them. Repeat the command to continue.

        Args:
            algorithms: Class names, names with arguments as in [Local, Ditto: {mu: 0.1}], or config files. The default
                is [Local, FedAvg, FedAvgFT, FedRep, Ditto].
            seeds: The seeds. The default is the trainer's seed and, without folds, the next two.
            grid: Settings to choose from on validation data, as in {model.lr: [0.01, 0.1], Ditto.mu: [0.1, 1]}.
            output: The study's folder. The default is a new one under runs/.
            metric: The metrics to tabulate, as in [accuracy, auroc]. The first chooses settings and rounds, and may end
                in _mean or _worst10. The default is the model's.
            jobs: How many runs to train at once.
            shard: The share of the runs to train here, such as 2/8. In a SLURM array, the default is the task's.
            folds: Cross-validate within each client, in this many folds.
            select: Whether to score the last round, or the best on validation data.
            search: Ranges to search with Optuna, as in {model.lr: {low: 0.001, high: 1, log: true}}.
            trials: The settings that a search tries for each algorithm, seed and fold. The default is 20.
            vary: Values to run the study at, in every combination, as in {data.partition.alpha: [0.1, 1]}.
            baseline: The algorithm that gains and verdicts are measured against. The default is Local.
            target: A score, for the rounds and bytes that are needed to reach it.
            mode: Whether min or max is better, for a first metric whose direction plfed does not know.
            dry_run: Only check the study, and say how many runs it has.
        """
        from plfed.cli.comparing import Configs, show_study
        from plfed.study import conducting, criteria, planning
        from plfed.study.design import Design

        scope = planning.Scope(seeds, grid, folds, search, trials, select, vary)
        design = Design(criteria.listed_metrics(metric), select, mode, baseline, target, scope.labels)
        with self._trust.guard(self._trust.distrusts_config):
            source = Configs(self.settings, algorithms, self._args, self._own_options)
            planned = planning.plan(source, scope, self.trainer.seed)
        folder = output or self.trainer.run_dir
        if (share := conducting.own_share(shard)) != slice(None) and folder is None:
            raise ValueError("The jobs that share a study need one folder. Set `--output`.")
        with self._trust.guard(folder is not None and any(folder.glob("*")), [config for _, config in planned]):
            ranks = conducting.ranks_for(planned, self.trainer, jobs)
            folder, runs = conducting.open_study(folder, planned, source, design, ranks, dry_run)
            if not dry_run:
                conducting.run_trials(folder, runs, source, design, ranks, jobs, share)
                self.failed = ranks.on_first(partial(show_study, folder))

    def report(
        self,
        folder: Path,
        output: Path | None = None,
        metric: str | None = None,
        baseline: str | None = None,
        target: float | None = None,
        mode: Mode = None,
    ) -> None:
        """Write an HTML page and figures for a run or a study.

        Args:
            folder: The run's or the study's folder.
            output: The page's file, or a folder for report.html. The default is the folder that is reported on.
            metric: The metric to show. The default is the model's first.
            baseline: What gains are measured against: an algorithm of a study, or for a run another run's folder.
            target: A score, for the rounds and bytes that are needed to reach it.
            mode: Whether min or max is better, for a metric whose direction plfed does not know.
        """
        print(f"Wrote {study.write_report(folder, output, metric, baseline, target, mode)}")

    def adapt(
        self,
        ckpt_path: str = "last",
        samples: list[int | None] | int | None = None,
        epochs: list[int | None] | int | None = None,
        new_labels: bool | None = None,
        output: Path | None = None,
        input: Path | None = None,
        trained_data: dict[str, Any] | None = None,
        clients: list[str | int] | None = None,
        overwrite: bool = False,
        include_samples: bool = False,
        member: int | str | None = None,
    ) -> None:
        """Personalize new clients: those that the run held out, or those of other files given as --data.path.

        Args:
            ckpt_path: A checkpoint's path, best or last.
            samples: The most training samples a client may use. A list gives a score for each; null is all of them.
            epochs: The epochs of adaptation, in place of the algorithm's own amount. A list gives a score for each.
            new_labels: Whether the labels mean something else. By default they do if their names or number differ.
            output: A folder for the scores, a figure and the new clients' models.
            input: Raw input for the new clients to predict on, into predictions.csv in the output folder.
            trained_data: Where the run's own files are, if they have moved, as in --trained_data.path moved.csv.
            clients: The new clients whose models are written, as for export.
            overwrite: Replace other clients' or another run's models in the output folder.
            include_samples: Write models that hold training samples, as KNNPer's do.
            member: In a group, the member that the new clients get.
        """
        with self._trust.guard(True):  # The run's own config is read, whichever was given.
            parts = reopen(self.settings, self._parts, ckpt_path, trained_data or {}, self._trust.is_given)
        ours = [output / "adaptation.csv", output / "models" / MANIFEST] if output else []
        if output is not None and any(output.glob("[!.]*")) and not any(map(Path.exists, ours)):
            raise FileExistsError(f"{output} holds other files. Choose a new folder as `--output`.")
        adaptation = Adaptation(parts, samples, epochs, new_labels=new_labels, member=member)
        self.datamodule, self.scores = parts.datamodule, adaptation.scores
        if self.trainer.is_global_zero and (input is None or output is not None):
            adaptation.show()
        if output is not None:
            adaptation.write(output, include_samples, clients=clients and list(map(str, clients)), overwrite=overwrite)
        if input is not None:
            write_predictions(self.trainer, None, input, output and output / "predictions.csv", new=True)
        if self.trainer.is_global_zero and output is not None:
            print(f"Wrote the scores and the models to {output}")

    def export(
        self,
        ckpt_path: str = "last",
        output: Path = Path("models"),
        clients: list[str | int] | None = None,
        compact: bool = False,
        programs: bool = False,
        overwrite: bool = False,
        study: Path | None = None,
        format: Literal["safetensors", "peft", "ckpt", "onnx"] = "safetensors",
        include_samples: bool = False,
    ) -> None:
        """Write each client's model, with all that is needed to predict from raw input.

        Args:
            ckpt_path: A checkpoint's path, best or last.
            output: The folder to write.
            clients: The clients to export. The default is all; under ClientPrivacy, the shared tensors alone.
            compact: Leave out of a client's file the tensors that equal the shared ones.
            programs: Also write a torch.export program for each client, which runs without the model's code.
            overwrite: Replace another export in the folder.
            study: A study's folder, in place of --config. --algorithm names a row of its table, whose chosen setting
                is exported at the first seed, or at --trainer.seed.
            format: With peft, a LoRA adapter for each client, which PeftModel.from_pretrained loads without plfed.
                With ckpt, a checkpoint for load_from_checkpoint. With onnx, a file for ONNX Runtime.
            include_samples: Export models that hold training samples, as KNNPer's do.
        """
        if format == "peft" and (compact or programs):
            raise ValueError("`compact` and `programs` are for the safetensors format. Leave them out.")
        self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
        chosen = None if clients is None else [str(client) for client in clients]
        options: Any = {"compact": compact, "programs": programs, "format": format, "include_samples": include_samples}
        write: Any = export_adapters if format == "peft" else partial(export_models, **options)
        files = write(self.trainer, output, chosen, overwrite=overwrite)
        if self.trainer.is_global_zero:
            what = f"the models of {len(files):,} client{'s' * (len(files) > 1)}" if files else "the shared tensors"
            print(f"Wrote {what} of {self.trainer.run_dir} to {output}")
            if format != "peft" and (held := json.loads((output / MANIFEST).read_bytes())["holds"]):
                print(f"Beside weights, it holds {'; '.join(held)}.")

    def predict(
        self,
        ckpt_path: str = "last",
        client: str | None = None,
        input: Path | None = None,
        output: Path | None = None,
        export: Path | None = None,
        keep: list[str] | str | None = None,
        input_format: dict[str, Any] | None = None,
    ) -> None:
        """Write predictions for new input as CSV, from a run or from an export.

        Args:
            ckpt_path: A checkpoint's path, best or last.
            client: The client whose model predicts. A table with the client column needs none.
            input: Raw input in the form of the training data. The default is the test data.
            output: The CSV file. The default is standard output.
            export: The folder of `plfed export`, in place of --config. It needs no run and no training data.
            keep: Columns of the input to carry into the output, such as [patient_id].
            input_format: How the input is written, where that differs from the training files, as in
                --input_format.decimal ,
        """
        client = dict(options_of(self._args)).get("--client", client)  # Whatever is typed is an id, even null.
        if export is None:
            self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
            if self.datamodule.newcomers is not None and client in self.datamodule.newcomers.train:
                self.trainer.adapt(self.model, self.datamodule, verbose=False)
            write_predictions(self.trainer, client, input, output, keep=keep or (), input_format=input_format)
            return
        if name := next((name for name, _ in options_of(self._args) if name.partition(".")[0] in _OF_A_RUN), None):
            raise ValueError(f"{name} is for a run, and `--export` needs none. `--input_format` describes the input.")
        if input is None:
            raise ValueError("An export holds no data to predict on. Give a file or a folder as `--input`.")
        opened = load_export(export, trust_code=self._trust.is_given)
        rows = opened.predict(input, client, keep or (), output, input_format)
        if output is None:
            write_rows(rows, None)

    def kits(self, *, server: str, sites: list[str], output: Path = Path("kits")) -> None:
        """Make the certificates of a server and its real sites.

        Args:
            server: The HOST:PORT at which the server listens, and the sites reach it.
            sites: The sites' names, which are their client ids.
            output: The folder to write, with a kit for each end.
        """
        _link().make_kits(server, sites, output)
        print(f"Wrote {output}. Give each site its own folder alone, in secret.")

    def serve(self, *, kit: Path, on_absence: Literal["wait", "skip"] = "wait") -> None:
        """Be the server of real sites. Repeat the command to continue.

        Args:
            kit: The server's folder from `plfed kits`.
            on_absence: Whether to stop, or to go on, once a site has not answered for --trainer.timeout seconds.
        """
        with self._end(kit, "server") as (link, folder, settings):
            sites = serving.Roster(link, folder, settings, self.settings.options.trainer.timeout, on_absence == "skip")
            if scores := serving.serve(self._parts, sites):
                print_scores(scores, f"After round {self._parts.trainer.current_round}")

    def join(self, *, kit: Path, allow: list[str] | None = None, min_samples: int = 5) -> None:
        """Train as one real site, whose data stays here. Repeat the command to continue.

        Args:
            kit: This site's folder from `plfed kits`.
            allow: What the algorithm may send beyond shared weights, of personal and statistics.
            min_samples: The fewest rows of which a score or a statistic is sent.
        """
        with self._end(kit, "client") as (link, folder, settings):
            joining.Member(link, self._parts, settings, folder, allow or (), min_samples).attend()

    def audit(self, folder: Path) -> None:
        """Show everything that the site of a run folder has sent, or that its server has received."""
        print(protocol.audit(folder))

    @contextmanager
    def _end(self, path: Path, role: str) -> Iterator[tuple[Any, Path, dict[str, Any]]]:
        kit = _link().Kit(path, role)
        folder = self._parts.trainer.run_dir or Path("runs", kit.name)
        with locked(folder), closing(_link().Link(kit)) as link:
            yield link, folder, protocol.common_settings({"plfed's version": __version__} | self.settings.config)
        print(f"The run is over. Its folder is {folder}.")

    def check(
        self,
        accelerator: str = "auto",
        devices: int | Literal["auto"] = "auto",
        folder: Path = Path(),
        timeout: float = 290.0,
    ) -> None:
        """Test this machine's devices against the CPU, and time them.

        Args:
            accelerator: cpu, gpu or auto.
            devices: The devices on each node. The default is every GPU, or two processes on a CPU.
            folder: Where your runs will be kept. A temporary folder is made in it, which every node must see.
            timeout: The seconds after which the checks count as failed.
        """
        from plfed.testing.machine import check_machine

        self.failed = not check_machine(accelerator, devices, folder, timeout)


def _link() -> Any:
    import_extra("nvflare", "sites", "A real site or server, which runs on Linux alone,")
    return import_module("plfed.sites.link")
