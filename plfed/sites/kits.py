"""Kits: the folders with which a server and its sites find and know each other."""

import json
import logging
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from nvflare.lighter.entity import Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from plfed.sites.messages import SERVER


def make_kits(address: str, sites: list[str], output: Path) -> None:
    """Write a kit for the server and one for each site. The key that signs them is not kept."""
    names, project = [SERVER, *sites], Project("plfed", "")
    if not ((port := re.fullmatch(r"[A-Za-z0-9.-]+:([0-9]{1,5})", address)) and 0 < int(port[1]) < 2**16):
        raise ValueError(f"{address!r} is no address. Give HOST:PORT, such as fl.example.org:8002.")
    if len({name.lower() for name in names if re.fullmatch(r"(?a)[^\W_][\w-]{0,62}", name)}) < max(len(names), 2):
        raise ValueError(f"`sites` is {sites}. Name each once, in letters, digits, - and _, and none of them {SERVER}.")
    if any(output.glob("*")):
        raise FileExistsError(f"{output} is not empty, and new kits would not work with old ones. Choose another.")
    for name in names:
        (project.set_server if name == SERVER else project.add_client)(name, "plfed", {})
    with TemporaryDirectory() as scratch:
        Provisioner(scratch, [WorkspaceBuilder(), CertBuilder()]).provision(project, None, logging.getLogger("nvflare"))
        for name in names:
            kit = shutil.copytree(Path(scratch, "plfed", "prod_00", name, "startup"), output / name)
            (kit / "kit.json").write_text(json.dumps({"address": address, "sites": sites * (name == SERVER)}))


class Kit:
    """The kit of a ``server`` or ``client``. Its ``name`` is its certificate's. The server's lists the ``sites``."""

    def __init__(self, folder: Path, role: str) -> None:
        files = {"ca_cert": "rootCA.pem", f"{role}_cert": f"{role}.crt", f"{role}_key": f"{role}.key"}
        self.credentials = {key: str(folder.absolute() / name) for key, name in files.items()}
        try:
            *certificates, _ = ((folder / name).read_bytes() for name in files.values())
            root, own = map(x509.load_pem_x509_certificate, certificates)
            own.verify_directly_issued_by(root)
            self.address, self.sites = map(json.loads((folder / "kit.json").read_bytes()).get, ("address", "sites"))
        except (FileNotFoundError, InvalidSignature, ValueError):
            raise ValueError(f"{folder} is no whole {role} kit, or has a foreign certificate. Copy it anew.") from None
        self.name = str(own.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
