"""Kits: the folders with which a server and its sites find and know each other."""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

SERVER = "server"


def _require_nvflare() -> None:
    if find_spec("nvflare") is None:
        raise ModuleNotFoundError("Real sites need NVFlare, on Linux. Run `pip install 'plfed[sites]'`.")


def check_address(address: str) -> str:
    if not ((match := re.fullmatch(r"[A-Za-z0-9.-]+:([0-9]{1,5})", address)) and 0 < int(match[1]) < 2**16):
        raise ValueError(f"{address!r} is no address. Give HOST:PORT, such as fl.example.org:8002.")
    return address


def make_kits(server: str, sites: Sequence[str], output: Path) -> None:
    """Write a kit for the server and one for each site. The key that signs them is not kept."""
    _require_nvflare()
    from nvflare.lighter.entity import Project
    from nvflare.lighter.impl.cert import CertBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder
    from nvflare.lighter.provisioner import Provisioner

    names, address = [SERVER, *sites], check_address(server)
    if wrong := [name for name in sites if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,62}", name, re.ASCII)]:
        raise ValueError(f"{wrong[0]!r} cannot be a site's name. Use up to 63 letters, digits, hyphens or underscores.")
    if not sites or len({name.lower() for name in names}) < len(names):
        raise ValueError(f"`sites` is {list(sites)}. Name each site once, and none of them `{SERVER}`.")
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} is not empty, and new kits would not work with old ones. Choose another.")
    project = Project("plfed", "")
    project.set_server(SERVER, "plfed", {})
    for site in sites:
        project.add_client(site, "plfed", {})
    with TemporaryDirectory() as scratch:
        Provisioner(scratch, [WorkspaceBuilder(), CertBuilder()]).provision(project, None, logging.getLogger("nvflare"))
        for name in names:
            kit = shutil.copytree(Path(scratch, "plfed", "prod_00", name, "startup"), output / name)
            (kit / "kit.json").write_text(json.dumps({"address": address, "sites": [*sites] * (name == SERVER)}))


class Kit:
    """One end's kit. Its ``name`` is the one in its certificate, and only the server's lists the ``sites``."""

    def __init__(self, folder: Path, role: str) -> None:
        _require_nvflare()
        from cryptography import x509
        from cryptography.exceptions import InvalidSignature

        files = {"ca_cert": "rootCA.pem", f"{role}_cert": f"{role}.crt", f"{role}_key": f"{role}.key"}
        if missing := [name for name in (*files.values(), "kit.json") if not (folder / name).is_file()]:
            whose = "the server's" if role == SERVER else "a site's"
            raise FileNotFoundError(f"{folder} has no {missing[0]}. Give {whose} folder from `plfed kits`.")
        self.credentials = {key: str(folder.absolute() / name) for key, name in files.items()}
        try:
            root, own, _ = ((folder / name).read_bytes() for name in files.values())
            (certificate := x509.load_pem_x509_certificate(own)).verify_directly_issued_by(
                x509.load_pem_x509_certificate(root)
            )
            described = json.loads((folder / "kit.json").read_bytes())
            self.address, self.sites = check_address(described["address"]), list(described["sites"])
        except (InvalidSignature, ValueError, KeyError, TypeError):
            raise ValueError(f"{folder} is damaged, or has another authority's certificate. Copy it again.") from None
        if (end := certificate.not_valid_after_utc) < datetime.now(UTC):
            raise ValueError(f"{folder} expired on {end:%Y-%m-%d}. Make new kits for everyone, with the same names.")
        self.name = str(certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
