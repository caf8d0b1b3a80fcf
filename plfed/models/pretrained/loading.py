"""Imports the optional libraries, and says what to do when a model cannot be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def resolve_name(name: str | Path) -> str:
    """A folder's absolute path, or else the name as it is."""
    path = Path(name).expanduser()
    if str(name).strip() and path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{path} has no config.json. Give the folder in which a whole model was saved.")
        return str(path.resolve())
    if not str(name).strip() or path.exists() or path.is_absolute() or str(name).startswith("."):
        raise FileNotFoundError(f"`name` is {str(name)!r}. Give a model's folder, or its name on the Hugging Face Hub.")
    return str(name)


def check_available(name: str, revision: str | None = None) -> None:
    """Ask the Hub once for a model that has not been downloaded. Its own client would retry for half a minute."""
    import huggingface_hub as hub

    with explained(name):
        if Path(name).is_dir() or any(hub.try_to_load_from_cache(name, file, revision=revision) for file in _FILES):
            return
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
        except Exception as error:  # Those of the client's HTTP library have no standard base class.
            raise OSError(str(error) or type(error).__name__) from error


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a library's failure to load the model ``name`` into one line that names the fix."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        if "trust_remote_code" in str(error):
            reason, fix = "it comes with code of its own", "Read that code, and then set `trust_remote_code` to run it"
        elif Path(name).is_dir():
            fix = "Check that the folder holds the whole model, or save it again"
        else:
            fix = (
                "Check the name on huggingface.co, and log in if the model is gated. Without a network, give a folder "
                "that holds the model"
            )
        raise ValueError(f"Cannot load the model {name}: {reason}. {fix}.") from error
