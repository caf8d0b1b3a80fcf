"""What a site refuses to send, and what a server refuses to count."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from plfed import algorithms, models
from plfed.data import IID, Table
from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.site.corruption import Corruption
from plfed.sites import protocol
from tests.algorithms.catalogue import ALGORITHMS
from tests.engine.support import Net, assert_close
from tests.sites.nearby import Killed, Nearby, trainer_of
from tests.sites.test_same_numbers import SITES, assert_same_run, ends, simulated


def test_the_server_gets_what_the_sites_have_recorded_and_no_head():
    federation, heads = Nearby(ends(algorithms.FedRep), SITES, allow=(), min_samples=6), []

    def note_head(name, head, _):
        if head["kind"] == "save":
            heads.append(federation.members[name]._run.models().state_dict(name)["head.weight"])

    federation.after = note_head
    scores = federation.serve()
    sent = [json.loads(line) for site in SITES for line in Path(site, "sent.jsonl").read_text().split("\n")[1:]]
    assert sorted(own["sha256"] for own in sent) == sorted(
        hashlib.sha256(own).hexdigest() for own in federation.received
    )
    stored = [path.read_bytes() for path in Path("server").rglob("*") if path.is_file()]
    for head in heads:
        assert not any(head[0].numpy().tobytes() in data for data in [*federation.received, *stored])
    uploads = [own["message"]["body"]["parts"] for own in sent if own["message"]["kind"] == "train"]
    assert len(heads) == 6 and uploads == [{"model": ["body.bias", "body.weight"]}] * 6
    withheld = {(own["site"], own["message"]["kind"]) for own in sent if not own["message"]["body"]}
    assert {pair for pair in withheld if pair[1] in ("val", "test")} == {
        ("c0", "val"),
        ("c2", "test"),
    }  # Five rows each.
    assert "test/personal/loss" in scores and "c0, train: 2 sent" in protocol.audit(Path("c0"))


class Mine(algorithms.FedAvg):
    pass


class Declared(algorithms.FedAvg):
    reveals = ()


@pytest.mark.parametrize(
    ("kind", "allow", "message"),
    [
        (algorithms.FedAMP, ["statistics"], r"--allow '\[personal\]'"),
        (algorithms.FedProto, [], r"--allow '\[statistics\]'"),
        (Mine, [], r"--allow '\[personal, statistics\]'"),
        (lambda: algorithms.Algorithm((own := Mine()).callback, own.aggregator), [], "personal, statistics"),
        (algorithms.FedProto, ["statistics"], "A statistic of [1-4] rows"),
    ],
)
def test_more_than_shared_weights_needs_the_sites_consent(kind, allow, message):
    with pytest.raises(ValueError, match=message):
        Nearby(ends(kind), SITES, allow, min_samples=5).start("c0")
    Nearby(ends(Declared), SITES, allow, min_samples=5).start("c0")


def test_every_algorithm_that_reads_single_uploads_declares_it():
    undeclared = [
        kind.__name__
        for kind in ALGORITHMS
        if not kind.reveals and (kind().aggregator.stacked or kind().aggregator.summed)
    ]
    assert undeclared == ["FedKD"]  # It sums the bytes of its uploads.


def tampered(kind, change):
    """A federation whose server's training requests pass through ``change(head, work)``."""
    federation = Nearby(ends(kind), SITES, allow=())
    send = federation.send

    def changed(name, data):
        head, read = protocol.from_bytes(data) if data else ({}, None)
        if head.get("kind") == "train":
            initial = federation.trainer._simulation.server.initial
            change(head, (work := read(initial.part))["work"], initial)
            data = protocol.to_bytes(head, work)
        send(name, data)

    federation.send = changed
    return federation


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head, request, _: request.update(task="personalize"), "not among the callback's `tasks`"),
        (lambda head, request, _: head.update(kind="exec", code="print()"), "no part of this run"),
        (lambda head, request, _: head.update(round=3), "no part of this run"),
        (lambda head, request, whole: request.update(message={"model": whole}), "would send personal weights"),
        (lambda head, request, _: head["model"].update(dtype="float16"), "c0 has another model: dtype"),
    ],
)
def test_a_site_does_only_what_its_own_algorithm_declares_and_sends_no_error(change, message):
    with pytest.raises(ValueError, match=message):
        tampered(algorithms.FedPer, change).serve()
    last = json.loads(Path("c0/sent.jsonl").read_text().splitlines()[-1])["message"]
    assert (last["kind"], last["body"]) == ("failed", {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body["totals"]["model"].fill_(torch.inf), "upload: its model is not finite"),
        (lambda body: body["totals"].update(model=body["totals"]["model"].float()), "upload: .* not in torch.float64"),
        (lambda body: body["totals"].update(model=torch.zeros(3).double()), r"upload: it holds .*\(3,\)"),
        (lambda body: body["totals"].update(control=torch.zeros(1).double()), "upload: .* where that of c0 holds"),
        (lambda body: body["totals"].update(more=torch.zeros(1)), "upload: it holds .*more"),
        (lambda body: body.update(sums={"loss": "text"}), "upload"),
        (lambda body: b"no message", "message"),
        (lambda body: protocol.OVERSIZED, "message: it has more than"),
    ],
)
def test_a_bad_upload_is_refused_by_its_sites_name(change, message):
    def spoil(name, head, reply):
        if name == "c1":
            other = change((found := protocol.from_bytes(reply)[0])["body"])
            return other if isinstance(other, bytes | str) else protocol.to_bytes(found)

    (federation := Nearby(ends(algorithms.SCAFFOLD), SITES)).after = spoil
    with pytest.raises(ValueError, match=f"Refused c1's {message}"):
        federation.serve()
    assert not list(Path("server").glob("checkpoints/*"))


def test_another_version_is_refused():
    (federation := Nearby(ends(algorithms.FedAvg), SITES)).settings["c1"] = {"plfed's version": "0.1"}
    with pytest.raises(ValueError, match=r"c1 cannot join: plfed's version is 0\.1"):
        federation.serve()


@pytest.mark.parametrize(
    ("kind", "options", "skips", "message"),
    [
        (algorithms.Pooled, {}, False, "Pooled"),
        (algorithms.CFL, {}, True, "CFL needs every site"),
        (algorithms.FedAvg, {"dropout_rate": 0.1}, False, "dropout_rate"),
        (algorithms.FedAvg, {"corruption": Corruption(0.3)}, False, "corruption"),
        (algorithms.FedAvg, {"privacy": ClientPrivacy(epsilon=1)}, False, "ClientPrivacy"),
        (algorithms.FedAvg, {"privacy": SamplePrivacy(epsilon=1)}, True, "SamplePrivacy, unless"),
        (algorithms.FedAvg, {"enable_checkpointing": False}, False, "no checkpoints"),
    ],
)
def test_what_only_a_simulation_can_do_is_refused(kind, options, skips, message):
    with pytest.raises(ValueError, match=message):
        Nearby(ends(kind, **options), SITES).serve(skips)


def tables(wards="AB", model=None, **options):
    Path("tables").mkdir()
    for shift, site in enumerate(SITES):
        rows = [f"{i * 7 % 11 + 9 * shift},{(wards if shift else 'AB')[i % 2]},{i % 3}\n" for i in range(30)]
        Path(f"tables/{site}.csv").write_text("x,ward,label\n" + "".join(rows))

    def make(name):
        data = Table("tables" if name == "all" else f"tables/{name}.csv", **options)
        return models.MLP(hidden=[3], **model or {}), data, algorithms.FedRep(), trainer_of(2)

    return make


def test_a_table_scaled_by_each_site_needs_no_schema_and_sends_no_scale():
    federation = Nearby(make := tables(scaling="client"), SITES)
    assert_same_run(federation, federation.serve(), *simulated(make))
    assert not any(b"ward" in data for data in federation.received)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "All sites must encode alike, so give `schema`"),
        ({"scaling": "client", "wards": "AC"}, "c1 cannot join: the digest of its encoding is .* at c0"),
        ({"scaling": "client", "model": {"class_weights": "balanced"}}, "counts everyone's labels"),
        ({"scaling": "client", "partition": IID(2)}, "a `partition`"),
    ],
)
def test_sites_must_encode_alike(options, message):
    with pytest.raises(ValueError, match=message):
        Nearby(tables(**options), SITES).serve()


def private(**privacy):
    return ends(algorithms.FedPer, lambda: Net(nn.Linear(4, 6)), privacy=SamplePrivacy(**privacy))


def test_private_sites_equal_the_simulation_given_its_noise_and_send_no_score():
    federation = Nearby(make := private(noise_multiplier=1.5, delta=1e-3, noise_seed=7), SITES)
    assert not federation.serve()
    trainer, _ = simulated(make)
    for site in SITES:
        assert_close(federation.opened(site).client_state_dict(site), trainer.client_state_dict(site), 1e-9)
    assert federation.trainer.history[-1]["epsilon"] == pytest.approx(trainer.history[-1]["epsilon"])
    assert not any(b"loss" in data for data in federation.received)


def test_a_private_site_repeats_its_reply_and_gives_no_second_one():
    federation, uploads = Nearby(private(noise_multiplier=1.5), SITES), []

    def kill(name, head, reply):
        uploads.append(protocol.from_bytes(reply)[0]["body"]["totals"]["model"])
        raise Killed

    federation.after = kill
    for _ in range(2):
        federation.members.clear()
        with pytest.raises(Killed):
            federation.serve()
    assert torch.equal(*uploads)
    again = tampered(algorithms.FedPer, lambda head, request, _: request["message"]["model"].params.add_(1))
    again.make = federation.make
    with pytest.raises(ValueError, match="ε covers no second reply"):
        again.serve()
