import os
import shutil
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest

from plfed.sites.link import Kit, Link, make_kits
from plfed.sites.protocol import JOINED, LEFT, OVERSIZED
from tests.cluster.forks import wait_until
from tests.sites.network import ADDRESS, End, on_loopback_alone


def with_link(function, name):
    with closing(Link(Kit(Path(name), "server" if function is serve else "client"))) as link:
        function(link)


def echo(link):
    link.check_server()
    while True:
        if isinstance(data := link.receive(60)[1], bytes):
            link.send("server", data[::-1])


def serve(link):
    Path("up").touch()
    assert {link.receive(60), link.receive(60)} == {("north", JOINED), ("south", JOINED)}
    for site in ("north", "south"):
        link.send(site, b"ab" * 2**20)
        assert link.receive(60) == (site, b"ba" * 2**20)
    Path("exchanged").touch()
    assert [link.receive(60), link.receive(60)] == [("north", LEFT), ("north", JOINED)]
    link.send("north", b"again")
    assert link.receive(60) == ("north", b"niaga")
    link.limit = 4
    link.send("south", b"large")
    assert link.receive(60) == ("south", OVERSIZED)
    Path("done").touch()
    wait_until(Path("stopped").exists)
    link.send("south", bytes(2**27))  # Closing must not wait for a transfer that cannot end.


def pose_as(name, folder):
    kit = Kit(Path(folder), "client")
    kit.name, kit.credentials["ca_cert"] = name, "kits/server/rootCA.pem"
    assert not isinstance(Link(kit).receive(60)[1], bytes)


def exchange():
    make_kits(ADDRESS, ["north", "south"], Path("kits"))
    make_kits(ADDRESS, ["west"], Path("others"))
    server = End("server", with_link, serve, "kits/server")
    wait_until(lambda: Path("up").exists() or server.poll() is not None)
    End("mixed", pose_as, "west", "others/west")  # The server sees neither of these two join.
    End("renamed", pose_as, "west", "kits/north")
    foreign = End("foreign", with_link, echo, "others/west")
    assert foreign.wait() == 1 and "certificate is foreign" in foreign.output
    north, south = End("north", with_link, echo, "kits/north"), End("south", with_link, echo, "kits/south")
    wait_until(lambda: Path("exchanged").exists() or server.poll() is not None)
    north.kill()
    End("north", with_link, echo, "kits/north")
    wait_until(lambda: Path("done").exists() or server.poll() is not None)
    os.kill(south.pid, signal.SIGSTOP)
    Path("stopped").touch()
    assert server.wait() == 0, server.output

    assert stat.S_IMODE(Path("kits/north/client.key").stat().st_mode) == 0o600
    assert sorted(path.name for path in Path("kits").rglob("*.key")) == ["client.key", "client.key", "server.key"]
    shutil.copy("others/west/client.crt", "kits/south")
    with pytest.raises(ValueError, match="has a foreign certificate"):
        Kit(Path("kits/south"), "client")
    with pytest.raises(ValueError, match="is no whole client kit"):
        Kit(Path("kits/server"), "client")
    for address, sites, message in [
        ("host", ["a"], "is no address"),
        (ADDRESS, ["../a"], "Name each once"),
        (ADDRESS, ["a", "A"], "Name each once"),
        (ADDRESS, ["server"], "Name each once"),
        (ADDRESS, ["a"], "is not empty"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            make_kits(address, sites, Path("kits"))


def test_sites_exchange_bytes_and_come_back_and_no_other_certificate_is_let_in():
    on_loopback_alone(exchange)
