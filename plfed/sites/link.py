"""Carries bytes between a server and its sites, by NVFlare's cells under mutual TLS.

Only NVFlare's messaging runs. Without its jobs, console and log streaming, nothing can send a site code or commands.
"""

import logging
import socket
import ssl
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey, MessagePropKey
from nvflare.fuel.f3.drivers.aio_context import AioContext
from nvflare.fuel.f3.drivers.net_utils import get_ssl_context
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.byte_receiver import RxTask
from nvflare.fuel.f3.streaming.byte_streamer import ByteStreamer
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey
from nvflare.fuel.f3.streaming.stream_types import StreamError

from plfed.sites.kits import Kit
from plfed.sites.messages import JOINED, LEFT, OVERSIZED, SERVER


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
