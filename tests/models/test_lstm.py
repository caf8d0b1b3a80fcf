import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.data import DataInfo
from plfed.models import LSTM, SplitModel

TOKENS = torch.tensor([[3, 1, 4, 1], [5, 2, 0, 0], [6, 0, 0, 0]])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return LSTM(4, 6, num_layers=2, vocab_size=7, num_classes=3).double()


def test_each_row_matches_a_stock_lstm_on_its_tokens_alone(model):
    encoder, stock = model.body[0], nn.LSTM(4, 6, 2).double()
    stock.load_state_dict(encoder.lstm.state_dict())
    expected = [stock(encoder.embedding.weight[row[row > 0]])[0][-1] for row in TOKENS]
    torch.testing.assert_close(model.body(TOKENS), torch.stack(expected))


@pytest.mark.parametrize("sides", [(0, 9), (9, 0), (2, 3)])
def test_extra_padding_does_not_change_predictions(model, sides):
    assert torch.equal(model(F.pad(TOKENS, sides)), model(TOKENS))


def test_an_empty_text_has_zero_features_and_padding_gets_no_gradient(model):
    assert not model.body(torch.zeros(2, 5, dtype=torch.long)).any()
    model(TOKENS).sum().backward()
    assert model.body[0].embedding.weight.grad.any(1).tolist() == [False] + [True] * 6


def test_without_a_padding_id_zero_is_a_token():
    model = LSTM(vocab_size=7, num_classes=3, padding_id=None)
    assert not torch.equal(model(F.pad(TOKENS, (0, 1))), model(TOKENS))


def test_word_vectors_are_frozen_and_follow_the_vocabulary():
    model = LSTM()
    for vectors in torch.randn(2, 7, 5):
        model.build(DataInfo((4,), 2, vocab_size=7, word_vectors=vectors))
        weight = model.body[0].embedding.weight
        assert torch.equal(weight, vectors)
        assert not weight.requires_grad
    fresh = LSTM(embedding_dim=5, vocab_size=7, num_classes=2)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(TOKENS), model(TOKENS))


def test_data_that_is_not_text_is_refused():
    with pytest.raises(ValueError, match="vocab_size"):
        LSTM().build(DataInfo((20,), 2))


def test_a_stock_recurrent_layer_is_batched_where_cudnn_would_move_its_weights(monkeypatch):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.out = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2)

        def forward(self, x):
            return self.out(self.gru(x)[0][:, -1])

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: [w.data_ptr() for w in self._flat_weights])
    torch.manual_seed(0)
    sites = {name: TensorDataset(torch.randn(8, 5, 3), torch.arange(8) % 2) for name in "abc"}
    model, found = SplitModel(Reader(), head="out"), []
    for executor in ("batched", "loop"):
        trainer = FederatedTrainer(1, barebones=True, executor=executor, precision="64-true")
        trainer.fit(model, FederatedDataModule.from_clients(sites), FedAvg())
        found.append(trainer.global_state_dict())
    torch.testing.assert_close(*found)
