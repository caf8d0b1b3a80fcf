"""Noise and sampling follow from a secret that only the checkpoint holds."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats

from plfed import algorithms as a
from plfed.cli import main
from plfed.core.packing import unpack
from plfed.export import export_models
from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.privacy.base import Streams, new_secret
from plfed.study import write_report
from tests.engine.support import Net, assert_close, federation, models
from tests.privacy.support import push
from tests.privacy.test_sample_level import Flat, moved
from tests.runs import federation as stored

pytest.importorskip("opacus")
KINDS = pytest.mark.parametrize("kind", [ClientPrivacy, SamplePrivacy])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_is_standard_normal_and_independent_within_and_between_draws(dtype):
    streams, like = Streams(new_secret(0), [("a",), ("b",)]), torch.empty(0, dtype=dtype)
    draws = torch.cat([streams.normal(range(2), 200_000, like) for _ in range(2)])
    assert draws.dtype == dtype
    assert stats.kstest(draws.flatten().numpy(), "norm").pvalue > 0.01
    assert int((draws.abs() > 3.5).sum()) == pytest.approx(800_000 * 2 * stats.norm.sf(3.5), rel=0.15)
    halves = draws.reshape(8, -1)  # The two halves of a draw share their radii.
    assert (torch.corrcoef(torch.cat([halves, halves.square()])) - torch.eye(16)).abs().max() < 0.015


def test_a_clients_noise_does_not_depend_on_its_cohort():
    secret, like = new_secret(0), torch.empty(0, dtype=torch.float64)
    together, alone = Streams(secret, [("a",), ("b",)]), Streams(secret, [("b",)])
    together.normal(range(1), 7, like)
    assert_close(together.normal(range(2), 7, like)[1], alone.normal(range(1), 7, like)[0], 1e-12)


def test_a_stream_has_a_key_of_128_bits():
    """With 32 bits, some of a long run's streams coincide."""
    digest = hashlib.blake2b(b"(1, 'a', 'samples')", key=bytes(32), digest_size=32).digest()
    expected = np.random.Philox(key=int.from_bytes(digest[:16])).random_raw(4)
    assert Streams("00" * 32, [(1, "a")]).samplers[0].bit_generator.random_raw(4).tolist() == expected.tolist()


def run(privacy, run_dir, rounds=1, ckpt_path=None, model=Net, algorithm=None, **options):
    torch.manual_seed(0)
    trainer = stored.trainer(rounds, run_dir, privacy=privacy, checkpoint_every_n_rounds=1, **options)
    trainer.fit(model(), federation(), algorithm or a.FedAvgFT(finetune_epochs=1), ckpt_path)
    return trainer


def noise_of(privacy, run_dir, *arguments, **options):
    state = run(privacy, run_dir, *arguments, model=Flat, algorithm=a.FedAvg(steps=1), **options).global_state_dict()
    torch.manual_seed(0)
    return moved(state, Flat())


@KINDS
def test_two_runs_with_one_config_have_unrelated_noise_unless_it_is_asked_to_repeat(kind):
    seeds, privacy = [None, None, 7, 8, 7], {seed: kind(noise_multiplier=1, noise_seed=seed) for seed in (None, 7, 8)}
    noises = torch.stack([noise_of(privacy[seed], f"run{number}") for number, seed in enumerate(seeds)])
    assert (torch.corrcoef(noises[:4]) - torch.eye(4)).abs().max() < 0.05
    assert torch.equal(noises[2], noises[4])


def test_who_is_sampled_is_secret_too():
    privacy = ClientPrivacy(noise_multiplier=0)
    clients = [push(torch.zeros(100, 1), participation=0.5, privacy=privacy).algorithm.callback.seen for _ in range(2)]
    assert clients[0] != clients[1]
    batches = [models(run(SamplePrivacy(noise_multiplier=0), name))["c4"]["head.bias"] for name in "ab"]
    assert not torch.equal(*batches)


@KINDS
def test_a_run_that_is_killed_and_resumed_equals_its_unbroken_copy(kind):
    """In round 3, the folder is what a kill would leave behind."""
    kill = stored.After(3, lambda _: shutil.copytree("unbroken", "killed"))
    unbroken = run(kind(noise_multiplier=1), "unbroken", 4, callbacks=kill)
    assert not Path("killed/checkpoints/round-000003").exists()
    assert_close(models(run(kind(noise_multiplier=1), "killed", 4, "last")), models(unbroken), 0)


@KINDS
def test_a_continuation_with_other_settings_shares_no_noise_with_the_first(kind):
    privacy = kind(noise_multiplier=1)
    start = noise_of(privacy, "run")
    same = noise_of(privacy, "same", 2, "run")
    with pytest.warns(UserWarning, match="other settings"):
        other = noise_of(privacy, "other", 2, "run", gradient_clip_val=1e6)
    assert torch.cosine_similarity(same - start, other - start, dim=0).abs() < 0.05


@KINDS
def test_only_the_checkpoint_holds_the_secret(kind):
    export_models(trainer := run(kind(noise_multiplier=1), "run"), "export", ["c0"])
    trainer.test(verbose=False)
    write_report("run")
    server = Path("run/checkpoints/round-000001/server.safetensors")
    secret = unpack(safetensors.torch.load_file(server), "privacy")["secret"]
    forms = (secret[:16].encode(), bytes.fromhex(secret)[:8])
    holders = [path for path in Path().rglob("*") if path.is_file() and any(f in path.read_bytes() for f in forms)]
    assert (len(secret), holders) == (64, [server])


@KINDS
def test_an_export_states_epsilon_only_if_the_noise_is_secret(kind):
    for seed in (None, 7):
        export_models(run(kind(noise_multiplier=1, noise_seed=seed), f"run{seed}"), f"export{seed}", ["c0"])
    secret, seeded = (json.loads(Path(f"export{seed}/manifest.json").read_text())["privacy"] for seed in (None, 7))
    assert (secret["epsilon"], secret["delta"]) == (stored.summary("runNone")["epsilon"], 1e-5)
    assert "epsilon" not in seeded
    assert stored.summary("run7")["epsilon"] > 0


def test_a_run_that_was_stored_without_a_secret_opens_and_states_no_epsilon():
    with tarfile.open(Path(__file__).parents[1] / "fixtures/release-67fb4ec/folders.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = "runs/sample_private"
    assert stored.summary(folder)["epsilon"] > 0
    assert "ε" not in Path(write_report(folder)).read_text()
    options = ["--config", f"{folder}/config.yaml", "--data.path", str(Path("visits.csv").absolute())]
    main(["fit", *options, "--ckpt_path", "last", "--trainer.max_rounds", "4"])
    main(["export", *options, "--output", "export"])
    assert stored.summary(folder)["epsilon"] is None
    stated = json.loads(Path("export/manifest.json").read_text())["privacy"]
    assert stated["noise"] == "public" and "epsilon" not in stated
