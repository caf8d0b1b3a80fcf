"""Whether a score is better when higher. That is declared, known or given by the user, and never guessed."""

import re

_HIGHER = (
    "accuracy acc auroc auc auprc precision recall sensitivity specificity f1 dice iou miou jaccard cindex c_index "
    "concordance r2 mcc kappa psnr ssim bleu ndcg"
)
_LOWER = "loss error err error_rate mse rmse mae mape nll bce brier ece perplexity ppl wer distance hausdorff hd95"
# A standard score, which may be qualified, as `tumour_dice` and `recall_3` are.
_KNOWN = re.compile(
    rf"(^|[_/ .-])(({_HIGHER.replace(' ', '|')})|{_LOWER.replace(' ', '|')})(_(score|epoch|val|test|\d+))*$"
)
_NEGATED = re.compile(r"(^|[_/ .-])(neg|negative|minus|inverse)[_ -]")
OVER_CLIENTS = re.compile("_(mean|worst10)$")


def higher_is_better(name: str) -> bool | None:
    """The direction of a standard score, or ``None``.

    >>> [higher_is_better(name) for name in ("cherry_accuracy", "val/dice_loss", "accuracy_drop", "neg_loss")]
    [True, False, None, None]
    """
    found = _KNOWN.search(name := OVER_CLIENTS.sub("", name.lower()))
    return None if found is None or _NEGATED.search(name) else bool(found[3])


def unknown_direction(name: str, option: str = "mode") -> str:
    return f"plfed does not know whether a higher {name} is better. Set `{option}` to min or max."
