"""The engine for algorithms that act on a model's features or logits: their losses, and their rules of prediction."""

from plfed.training.module.rules import ModelPass, PredictionRule, RuledWeights, load_client_state
from plfed.training.objective import Evaluation, Objective
