"""Carries bytes between a server and its sites, by NVFlare's cells under mutual TLS.

Only NVFlare's messaging runs. Without its jobs, console and log streaming, nothing can send a site code or commands.
"""

import logging
import socket
import ssl
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from plfed.sites.kits import SERVER, Kit

JOINED, LEFT, OVERSIZED = "joined", "left", "oversized"


class Link:
    """One end. What arrives from a peer is bytes, or the news that it has ``JOINED``, ``LEFT`` or sent too much.

    Attributes:
        limit: The most bytes that are accepted at once.
    """

    limit = 2**32

    def __init__(self, kit: Kit) -> None:
        from nvflare.fuel.f3.cellnet.cell import Cell

        logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # It takes every lost connection for an error.
        self.kit, self._inbox = kit, SimpleQueue[tuple[str, Any]]()
        if kit.name == SERVER:
            socket.create_server(self._address).close()  # NVFlare would keep trying a port that is taken.
        self._cell = Cell(kit.name, f"satcp://{kit.address}", True, dict(kit.credentials))
        self._cell.register_blob_cb("plfed", "*", self._arrive)
        core = self._cell.core_cell
        core.add_incoming_filter("*", "*", self._admit)
        core.set_cell_connected_cb(lambda agent: self._inbox.put((agent.get_fqcn(), JOINED)))
        core.set_cell_disconnected_cb(lambda agent: self._inbox.put((agent.get_fqcn(), LEFT)))
        core.start()

    @property
    def _address(self) -> tuple[str, int]:
        host, _, port = self.kit.address.partition(":")
        return host, int(port)

    def _admit(self, message: Any) -> bool:
        """Whether to drop a frame: one under another's name, for another end, or with objects to be built."""
        from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey, MessagePropKey
        from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey

        peer, header = message.get_prop(MessagePropKey.COMMON_NAME), message.get_header
        route = header(MessageHeaderKey.ORIGIN), header(MessageHeaderKey.DESTINATION)
        encodings = header(MessageHeaderKey.PAYLOAD_ENCODING), header(StreamHeaderKey.PAYLOAD_ENCODING)
        if header(StreamHeaderKey.SIZE, 0) > self.limit:
            self._inbox.put((peer, OVERSIZED))
            return True
        return route != (peer, self.kit.name) or Encoding.FOBS in encodings

    def _arrive(self, blob: Any) -> None:
        from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey

        self._inbox.put((blob.headers[MessageHeaderKey.ORIGIN], bytes(blob.result())))

    def send(self, peer: str, data: bytes) -> None:
        """Start to send. If the connection breaks first, the data is lost, and the peer has ``LEFT``."""
        from nvflare.fuel.f3.message import Message

        self._cell.send_blob("plfed", "bytes", peer, Message(None, data), optional=True, reliable=False)

    def receive(self, seconds: float) -> tuple[str, Any]:
        """The next peer and what came from it, or no name if nothing came in time."""
        with suppress(Empty):
            return self._inbox.get(timeout=max(seconds, 0))
        return "", None

    def check_server(self) -> None:
        """Refuse a server of another authority, which NVFlare would keep trying without a word."""
        from nvflare.fuel.f3.drivers.net_utils import get_ssl_context

        context = get_ssl_context({"scheme": "satcp", **self.kit.credentials}, ssl_server=False)
        try:
            context.wrap_socket(socket.create_connection(self._address, 5)).close()
        except ssl.SSLCertVerificationError as error:
            raise ConnectionError(
                f"The server at {self.kit.address} has a certificate that this kit does not accept "
                f"({error.verify_message}). Use kits that one `plfed kits` command has made."
            ) from None
        except OSError:
            pass  # It is not up yet.

    def close(self) -> None:
        self._cell.core_cell.stop()
