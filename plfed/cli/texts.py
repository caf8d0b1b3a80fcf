"""Keeps names and ids as text, where YAML would read ``no`` as false and ``010`` as 8."""

import re

import yaml

_NAME = re.compile(r"(label|client|split|time|input|pair)_column|sheet|client")
_NAMES = re.compile(r"(feature|ignore|categorical|numeric|exact)_columns|column_names|keep|(new_)?clients|classes")
_TAG = "tag:yaml.org,2002:"


def keep_as_text(option: str, node: yaml.Node) -> bool:
    """Mark the names or ids in an option's value as text, and say whether any needed it."""
    name = option.rpartition(".")[2].removeprefix("--").removesuffix("+")
    listed = isinstance(node, yaml.SequenceNode)
    items = [item for item in (node.value if listed else [node]) if isinstance(item, yaml.ScalarNode)]
    # A plain whole number stays one: it loses nothing, and a user's own class may take an index under such a name.
    if _NAMES.fullmatch(name) if listed else _NAME.fullmatch(name) and node.tag != f"{_TAG}null":
        misread = [item for item in items if not re.fullmatch(r"0|-?[1-9]\d*", item.value)]
    elif name == "missing_values" and listed:
        misread = [item for item in items if item.tag not in (f"{_TAG}int", f"{_TAG}float")]
    else:
        return False
    for item in misread:
        item.tag, item.style = f"{_TAG}str", '"'
    return bool(misread)


def quoted_list(option: str, value: str) -> str:
    """A command line's value, with the names or ids quoted if it is a list of them."""
    try:
        node = yaml.compose(value, yaml.SafeLoader) if value.lstrip().startswith("[") else None
    except yaml.YAMLError:
        return value
    return yaml.serialize(node, allow_unicode=True).strip() if node and keep_as_text(option, node) else value
