"""What a cohort and a server offer to any algorithm."""

from collections import Counter

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed import algorithms as a
from plfed.cli import main
from plfed.models import MLP
from tests.algorithms.networks import Network, samples
from tests.algorithms.plain import DATA, START, assert_close, network
from tests.algorithms.quadratics import fit


def visit(look, rounds=1, model=None, tensors=DATA, aggregator=None, batch_size=4, **options):
    """Call ``look(cohort, w)`` in each round, and return the trainer."""

    class Looking(a.ClientCallback):
        def local_update(self, cohort, message):
            return {"model": cohort.model(message["model"])} | (look(cohort, message["model"]) or {})

    own = {client: TensorDataset(*pair) for client, pair in tensors.items()}
    data = FederatedDataModule.from_clients(own, batch_size=batch_size, eval_batch_size=4)
    return fit(a.Algorithm(Looking(), aggregator or a.Averaging()), rounds, model or Network(), data, **options)


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("make", [Network, lambda: MLP([5], input_shape=[4], num_classes=3).double()])
def test_evaluations_are_those_of_each_clients_model_in_eval_mode(make, executor):
    model, twin, checked = make(), make().eval(), []

    def look(cohort, w):
        own = cohort.model(w) + cohort.noise(w.params.shape, "apart")
        everything, losses, means = cohort.evaluate_all(own), cohort.losses(own), cohort.class_means(own)
        for row, (x, y) in enumerate(map(DATA.get, cohort.ids)):
            twin.load_state_dict(own[row].named())
            assert_close(tuple(everything[row]), (twin.body(x), twin(x), y))
            assert_close(losses[row], F.cross_entropy(twin(x), y))
            assert_close(means[row], torch.stack([twin.body(x)[y == c].mean(0).nan_to_num() for c in range(3)]))
            assert_close(cohort.class_counts()[row], y.bincount(minlength=3))
        padded = torch.nn.utils.rnn.pad_sequence([seen.logits for seen in everything], batch_first=True)
        for batch in cohort.batches(a.Work(epochs=1)):
            assert_close(cohort.evaluate(own[batch.rows], batch).logits, batch.take(padded))
            assert_close(cohort.evaluate(w, batch), cohort.evaluate(cohort.model(w)[batch.rows], batch))
        checked.extend(cohort.ids)

    visit(look, model=model, executor=executor)
    assert sorted(checked) == sorted(DATA)


def test_a_body_with_code_of_its_own_never_sees_two_clients_in_one_batch():
    class CentredWhenLarge(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(0) if len(x) > 5 else x

    model, checked = Network(), []
    model.body = torch.nn.Sequential(CentredWhenLarge())
    model.head = torch.nn.Linear(4, 3).double()
    tensors = {k: (torch.full((4, 4), float(n)).double(), torch.arange(4) % 3) for n, k in enumerate("abc")}

    def look(cohort, w):
        for batch in cohort.batches(a.Work(epochs=1)):
            for client, seen in zip(cohort.ids[batch.rows], cohort.evaluate(w, batch).features, strict=True):
                assert_close(seen, tensors[client][0])
                checked.append(client)

    visit(look, model=model, tensors=tensors)
    assert sorted(checked) == ["a", "b", "c"]


def test_a_slice_is_apart_from_the_rest_and_fixed_unless_it_is_redrawn():
    found = []

    def look(cohort, w):
        sides = [*cohort.split(0.25, "x"), cohort.split(0.25, "x", redraw=True)[1]]
        found.append([[set(seen.target.tolist()) for seen in side.evaluate_all(w)] for side in sides])

    visit(
        look,
        2,
        tensors={k: (torch.zeros(n, 4), torch.arange(n)) for k, n in (("a", 20), ("b", 2), ("c", 1))},
        model=Network(20),
    )
    (rest, held, redrawn), later = found
    assert [len(own) for own in rest + held] == [15, 1, 1, 5, 1, 1]
    assert [len(one | other) for one, other in zip(rest, held, strict=True)] == [20, 2, 1]
    assert later[:2] == [rest, held]
    assert later[2][0] != redrawn[0]


def test_a_sum_is_not_weighted_and_rows_of_zeros_are_not_sent():
    class Summing(a.Averaging):
        summed = sparse = ("counts",)

        def aggregate(self, server, uploads):
            assert_close(uploads.sum("counts"), torch.cat([y for _, y in DATA.values()]).bincount())
            with pytest.raises(KeyError, match="`summed`"):
                uploads.sum("model")

    trainer = visit(lambda cohort, w: {"counts": cohort.class_counts()}, aggregator=Summing())
    assert trainer.history[0]["bytes_up"] - trainer.history[0]["bytes_down"] == 8 * sum(
        len(y.unique()) for _, y in DATA.values()
    )


def test_drawn_weights_are_seeded_and_leave_the_module_and_the_other_part_alone():
    model = Network()
    trainer = visit(lambda cohort, w: None, 0, model)
    with trainer._simulation.model.attached():
        draw = trainer._simulation.server.draw_weights
        one, again, other, head = (w.named() for w in (draw("x"), draw("x"), draw("y"), draw("x", "head")))
    assert_close(one, again, 0)
    assert_close(model.state_dict(), START, 0)
    assert not torch.equal(one["body.0.weight"], other["body.0.weight"])
    assert [key for key in START if not torch.equal(head[key], START[key])] == ["head.weight", "head.bias"]


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("unit", ["epochs", "steps"])
def test_work_by_client_gives_each_what_it_would_get_alone(unit, executor):
    amounts, tensors = {"a": 3, "b": 0, "c": 1, "d": 2}, samples({"a": 6, "b": 10, "c": 15, "d": 3})
    data = FederatedDataModule.from_clients({k: TensorDataset(*pair) for k, pair in tensors.items()}, batch_size=4)
    together = fit(a.Local(**{unit: amounts}), 1, network(), data, executor=executor)
    for client, amount in amounts.items():
        assert_close(
            together.client_state_dict(client),
            fit(a.Local(**{unit: amount}), 1, network(), data).client_state_dict(client),
        )


def test_a_range_is_drawn_for_each_client_and_round_and_includes_its_ends():
    work, drawn = a.Work.of(None, range(2, 5)), []

    def look(cohort, w):
        taken = Counter(row for batch in cohort.batches(work, "any") for row in range(len(cohort))[batch.rows])
        assert [taken[row] for row in range(len(cohort))] == cohort.count_steps(work).flatten().tolist()
        drawn.append(tuple(taken[row] for row in range(len(cohort))))

    visit(look, 8)
    assert {count for own in drawn for count in own} == {2, 3, 4}
    assert len(set(drawn)) > 3


@pytest.mark.parametrize("amount", [[3, 1], [1, 2, 3], [-1, 2], {"a": 0.5}, "2", range(0, 6, 2)])
def test_work_that_means_nothing_is_refused(amount):
    with pytest.raises(ValueError, match="`epochs"):
        a.FedAvg(epochs=amount)


@pytest.mark.parametrize(("text", "amount"), [("[1, 2]", (1, 2)), ("{0: 1, '1': 2}", {"0": 1, "1": 2})])
def test_work_from_the_command_line_resumes(text, amount):
    options = [
        "--algorithm=FedNova",
        f"--algorithm.steps={text}",
        "--data.partition=IID",
        "--data.partition.num_clients=2",
    ]
    main(["fit", *options, "--trainer.max_rounds=1", "--trainer.run_dir=run"])
    cli = main(["fit", "--config=run/config.yaml", "--trainer.max_rounds=2", "--ckpt_path=last"])
    assert (cli.algorithm.callback.work.steps, len(cli.trainer.history)) == (amount, 2)


@pytest.mark.parametrize(("name", "hook"), [("newcomers_message", "newcomer_message"), ("init_state", "initial_state")])
def test_a_method_that_resembles_a_hook_is_refused(name, hook):
    with pytest.raises(TypeError, match=f"Did you mean `{hook}`"):
        type("Misspelt", (a.Averaging,), {name: lambda self: None})
