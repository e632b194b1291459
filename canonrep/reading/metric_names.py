"""What a metric's name says about it, and the order in which metrics are shown."""

import functools
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase

from canonrep.formats.metric_values import AFTER

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOSS_WORD = re.compile(r"(?![fg]loss$).*loss(es)?|loss[dg]|nll|ppl|perplexity")
# `best_loss` starts at infinity, and `loss_scale` is no loss.
_NO_LOSS = frozenset("best min scale scaler weight coef coefficient".split())
_EVALUATION = frozenset("val valid validation eval evaluation test dev predict after".split())
# Words that leave a name the loss itself, as in `train/total_loss_step`.
_OF_THE_LOSS = frozenset("loss train training total step batch epoch avg mean metrics".split())
_COUNTER = frozenset("epoch epochs step steps iter iteration global train trainer".split())
_SCORE = frozenset(
    "acc accuracy accuracies reward rewards return score f auc auroc ap map iou miou dice bleu "
    "rouge precision recall psnr ssim ndcg mrr mcc spearman pearson".split()
)
_ERROR = frozenset("err error wer cer mae mse rmse fid".split())
_OF_THE_SCORE = frozenset("episode episodic charts".split())
_SPREAD = frozenset("std var min max".split())
# What a trainer logs about its own speed and schedule says little about a run.
_BOOKKEEPING = re.compile(r"runtime|_per_second|flos$|learning_rate$|(^|/)lr\b")
_GRADIENT_NORM = re.compile(r"grad.*norm|(?<![a-z])gnorm", re.IGNORECASE)


_Tier = IntEnum("_Tier", "THE_LOSS THE_SCORE THE_EVALUATION PART EVALUATION OTHER BOOKKEEPING")


@functools.lru_cache(2**14)
def is_loss(name: str) -> bool:
    words = _words(name)
    return any(map(_LOSS_WORD.fullmatch, words)) and _NO_LOSS.isdisjoint(words)


def is_evaluation(name: str) -> bool:
    return not _EVALUATION.isdisjoint(_words(name))


def is_training_loss(name: str) -> bool:
    return is_loss(name) and not is_evaluation(name)


def is_the_loss(name: str) -> bool:
    """Tell the loss that is trained on from a part of it, such as `aux_loss`."""
    return is_loss(name) and _words(name) <= _OF_THE_LOSS


def is_gradient_norm(name: str) -> bool:
    return bool(_GRADIENT_NORM.search(name))


def is_counter(name: str) -> bool:
    """Tell a name such as `epoch`, which a trainer adds to whatever it logs."""
    return bool(words := _words(name)) and words <= _COUNTER


def higher_is_better(name: str) -> bool | None:
    """Return None if the name does not say."""
    if is_loss(name) or not _ERROR.isdisjoint(_words(name)):
        return False
    return None if _SCORE.isdisjoint(_words(name)) else True


def metric_order(name: str) -> int:
    """A key that sorts the most telling first: losses, scores and evaluations, then the rest."""
    words = _words(name)
    if is_counter(name) or _BOOKKEEPING.search(name):
        return _Tier.BOOKKEEPING
    if is_the_loss(name):
        return _Tier.THE_LOSS
    if not _SPREAD.isdisjoint(words):
        return _Tier.OTHER
    if higher_is_better(name) is None:
        return _Tier.EVALUATION if is_evaluation(name) else _Tier.OTHER
    if words <= _OF_THE_LOSS | _OF_THE_SCORE | _SCORE:
        return _Tier.THE_SCORE
    is_whole = words - _EVALUATION <= _OF_THE_LOSS | _OF_THE_SCORE | _SCORE
    return _Tier.THE_EVALUATION if is_whole and not name.startswith(AFTER) else _Tier.PART


def chosen_metrics(names: Iterable[str], globs: Sequence[str] = ()) -> list[str]:
    """Return the names that fit a glob, or else all: by glob, and the most telling first.

    A glob may leave out what is before a slash, so `loss` finds `train/loss`. Among equals the
    order stays as given.
    """
    tiers = {name: metric_order(name) for name in names}
    # Trainers log the loss under several names, which must not crowd out the scores.
    repeats = sorted((name for name in tiers if tiers[name] == _Tier.THE_LOSS), key=len)[1:]
    in_order = sorted(tiers, key=(tiers | dict.fromkeys(repeats, _Tier.PART)).__getitem__)
    if not globs:
        return in_order
    return [*dict.fromkeys(name for glob in globs for name in in_order if _fits(name, glob))]


def _fits(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, "*/" + glob)


@functools.lru_cache(2**14)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(name))
