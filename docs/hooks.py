"""MkDocs hooks."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    """Make the README the home page."""
    readme = Path(config.config_file_path).with_name("README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_content(html, **_):
    """Show a docstring's Sphinx roles, such as :meth:`setup`, as plain code."""
    return re.sub(r":(?:attr|class|func|meth|mod):<code>~?", "<code>", html)
