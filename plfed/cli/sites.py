"""The subcommands of a federation of real sites."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from plfed import __version__
from plfed.callbacks.progress import print_scores
from plfed.runs.locking import locked
from plfed.sites import joining, messages, roster, serving, terms


def _nvflare(module: str) -> Any:
    if find_spec("nvflare") is None:
        raise ModuleNotFoundError("Real sites need NVFlare, on Linux. Run `pip install 'plfed[sites]'`.")
    return import_module(f"plfed.sites.{module}")


class SiteCommands:
    settings: Any
    _parts: Any

    def kits(self, *, server: str, sites: list[str], output: Path = Path("kits")) -> None:
        """Make the certificates of a server and its real sites.

        Args:
            server: The HOST:PORT at which the server listens, and the sites reach it.
            sites: The sites' names, which are their client ids.
            output: The folder to write, with a kit for each end.
        """
        _nvflare("kits").make_kits(server, sites, output)
        print(f"Wrote {output}. Give each site its own folder alone, in secret.")

    def serve(self, *, kit: Path, on_absence: Literal["wait", "skip"] = "wait") -> None:
        """Be the server of real sites. Repeat the command to continue.

        Args:
            kit: The server's folder from `plfed kits`.
            on_absence: Whether to stop, or to go on, once a site has not answered for --trainer.timeout seconds.
        """
        with self._end(kit, "server") as (link, folder, settings):
            sites = roster.Roster(link, folder, settings, self.settings.options.trainer.timeout, on_absence == "skip")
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
        print(messages.audit(folder))

    @contextmanager
    def _end(self, path: Path, role: str) -> Iterator[tuple[Any, Path, dict[str, Any]]]:
        kit = _nvflare("kits").Kit(path, role)
        folder = self._parts.trainer.run_dir or Path("runs", kit.name)
        with locked(folder), closing(_nvflare("link").Link(kit)) as link:
            yield link, folder, terms.common_settings({"plfed's version": __version__} | self.settings.config)
        print(f"The run is over. Its folder is {folder}.")
