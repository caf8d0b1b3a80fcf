"""MkDocs hooks."""

import re


def on_page_content(html, **_):
    """Show a docstring's Sphinx roles, such as :meth:`setup`, as plain code."""
    return re.sub(r":(?:attr|class|func|meth|mod):<code>~?", "<code>", html)
