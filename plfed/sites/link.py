"""Carries bytes between a server and its sites, by NVFlare's cells under mutual TLS, with a kit for each end.

Only NVFlare's messaging runs. Without its jobs, console and log streaming, nothing can send a site code or commands.
"""

import json
import logging
import re
import shutil
import socket
import ssl
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey, MessagePropKey
from nvflare.fuel.f3.drivers.aio_context import AioContext
from nvflare.fuel.f3.drivers.net_utils import get_ssl_context
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.byte_receiver import RxTask
from nvflare.fuel.f3.streaming.byte_streamer import ByteStreamer
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey
from nvflare.fuel.f3.streaming.stream_types import StreamError
from nvflare.lighter.entity import Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from plfed.sites.protocol import JOINED, LEFT, OVERSIZED, SERVER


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


class Link:
    """One end. From a peer come bytes, or the news that it has joined, has left, or has sent more than ``limit``."""

    limit = 2**32

    def __init__(self, kit: Kit) -> None:
        logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # It takes every lost connection for an error.
        host, _, port = kit.address.partition(":")
        self.kit, self._address, inbox = kit, (host, int(port)), SimpleQueue[tuple[str, Any]]()
        if kit.name == SERVER:
            socket.create_server(self._address).close()  # NVFlare would keep trying a port that is taken.
        self._inbox, self._cell = inbox, Cell(kit.name, f"satcp://{kit.address}", True, dict(kit.credentials))
        origin, core = MessageHeaderKey.ORIGIN, self._cell.core_cell
        self._cell.register_blob_cb("plfed", "*", lambda blob: inbox.put((blob.headers[origin], bytes(blob.result()))))
        core.add_incoming_filter("*", "*", self._drops)
        core.set_cell_connected_cb(lambda agent: inbox.put((agent.get_fqcn(), JOINED)))
        core.set_cell_disconnected_cb(lambda agent: inbox.put((agent.get_fqcn(), LEFT)))
        core.start()

    def _drops(self, frame: Message) -> bool:
        """Whether a frame is too large, under another's name, for another end, or holds objects to be built."""
        peer, header, key = frame.get_prop(MessagePropKey.COMMON_NAME), frame.get_header, MessageHeaderKey
        *route, encoding = map(header, (key.ORIGIN, key.DESTINATION, key.PAYLOAD_ENCODING))
        if is_oversized := header(StreamHeaderKey.SIZE, 0) > self.limit:
            self._inbox.put((peer, OVERSIZED))
        return is_oversized or route != [peer, self.kit.name] or encoding == Encoding.FOBS

    def send(self, peer: str, data: bytes) -> None:
        """Start to send. If the connection breaks first, the data is lost."""
        self._cell.send_blob("plfed", "bytes", peer, Message(None, data), optional=True, reliable=False)

    def receive(self, seconds: float) -> tuple[str, Any]:
        with suppress(Empty):
            return self._inbox.get(timeout=seconds)
        return "", None

    def check_server(self) -> None:
        """Refuse a server of another authority, which NVFlare would keep trying without a word."""
        context = get_ssl_context({"scheme": "satcp", **self.kit.credentials}, ssl_server=False)
        with suppress(OSError):  # It may not be up yet.
            try:
                context.wrap_socket(socket.create_connection(self._address, 5)).close()
            except ssl.SSLCertVerificationError as error:
                why = f"The server's certificate is foreign or has expired ({error.verify_message})"
                raise ValueError(f"{why}. Give everyone kits from one new `plfed kits` command.") from None

    def close(self) -> None:
        """NVFlare's own stop waits for a connection that is being made, and its threads for transfers that broke."""
        time.sleep(0.5)  # For the last message to leave.
        (stopping := Thread(target=self._cell.core_cell.stop, daemon=True)).start()
        stopping.join(2)
        for transfer in [*RxTask.rx_task_map.values(), *ByteStreamer.tx_task_map.values()]:
            transfer.stop(StreamError("closed"), notify=False)
        AioContext.close_global_context()
