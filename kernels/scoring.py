"""From the outputs of many probes to their predictions and scores, in a few operations on their device.

A problem is one label of one probe. Outputs are (problems, classes, rows), and labels (problems, rows), with
−1 where the true class is not known. A measure that is not defined is NaN. Ties go to the lower class.
scoring.h computes the same on a CPU.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TOP = 5
# `second_f1` is the second class's own, which is what the label of a multilabel target has.
CLASS_MEASURES = (
    *("accuracy", "top5", "balanced_accuracy", "auroc", "average_precision"),
    *("macro_f1", "second_f1", "log_loss"),
)
VALUE_MEASURES = ("r2", "mae", "correlation")
WORST_LOSS = -math.log(torch.finfo(torch.float64).eps)  # scikit-learn's, for a probability of 0
_LEAST_POWER = -87.0  # of e, under which float32 is subnormal, and devices would rank such values differently


@dataclass(frozen=True)
class Scored:
    """What some probes said of their rows. An array is None where it has no meaning."""

    measures: Tensor  # (problems, measures) float64
    predicted: Tensor  # (problems, rows)
    scores: Tensor | None = None  # (problems, classes, rows), or one line of margins for two classes
    losses: Tensor | None = None  # (problems, rows): minus the log of the true class's probability
    in_top5: Tensor | None = None  # (problems, rows)
    top_classes: Tensor | None = None  # (problems, 5, rows), the best first
    top_scores: Tensor | None = None  # (problems, 5, rows)


def score_classes(outputs: Tensor, labels: Tensor, probabilistic: bool) -> Scored:
    """Score float32 outputs. Those that are `probabilistic` are logits, and become log-probabilities."""
    n_classes = outputs.shape[1]
    true_class = labels.clamp_min(0).unsqueeze(1)
    in_top5 = top_classes = top_scores = None
    if n_classes == 2:
        margin = (outputs[:, 1] - outputs[:, 0]).nan_to_num()
        predicted = (margin > 0).long()
        scores = margin.unsqueeze(1)
        losses = -torch.nn.functional.logsigmoid(margin.where(labels > 0, -margin))
    else:
        highest, leader = outputs.max(1, keepdim=True)
        predicted = leader.squeeze(1)
        scores = _log_probabilities(outputs - highest, leader) if probabilistic else outputs
        losses = -scores.gather(1, true_class).squeeze(1)
    if n_classes > TOP:
        in_top5 = _is_in_top(outputs, true_class)
        top_scores, top_classes = scores.topk(TOP, dim=1)
    losses = losses.clamp_max(WORST_LOSS)

    known = labels >= 0
    n_known = known.sum(1, dtype=torch.float64)
    undefined = torch.full_like(n_known, torch.nan)
    n_true = _count_classes(labels, known, n_classes)
    n_predicted = _count_classes(predicted, known, n_classes)
    n_right = _count_classes(labels, predicted == labels, n_classes).double()
    f1 = 2 * n_right / (n_true + n_predicted)
    measures = [
        n_right.sum(1) / n_known,
        undefined if in_top5 is None else (in_top5 & known).sum(1) / n_known,
        (n_right / n_true).nanmean(1),
        *_ranking(scores, labels, n_true),
        f1.nanmean(1),
        f1[:, 1],
        losses.where(known, 0).sum(1, dtype=torch.float64) / n_known if probabilistic else undefined,
    ]
    kept_losses = losses if probabilistic else None
    return Scored(torch.stack(measures, 1), predicted, scores, kept_losses, in_top5, top_classes, top_scores)


def score_values(predicted: Tensor, labels: Tensor) -> Scored:
    """Score the float64 predictions (problems, rows) of a regression, whose labels are all known."""
    errors = predicted - labels
    true_centred = _centred(labels)
    predicted_centred = _centred(predicted)
    true_variance = true_centred.square().mean(1)
    predicted_variance = predicted_centred.square().mean(1).clamp_min(1e-300)  # a constant correlates at 0
    covariance = (true_centred * predicted_centred).mean(1)
    measures = [
        (1 - errors.square().mean(1) / true_variance).where(true_variance > 0, torch.nan),
        errors.abs().mean(1),
        covariance / true_variance.sqrt() / predicted_variance.sqrt(),
    ]
    return Scored(torch.stack(measures, 1), predicted)


def _centred(values: Tensor) -> Tensor:
    values = values - values[:, :1]  # a constant is then exactly 0
    return values - values.mean(1, keepdim=True)


def _log_probabilities(below_leader: Tensor, leader: Tensor) -> Tensor:
    """The leader is left out of the sum, so that probabilities next to 1 keep their order."""
    powers = below_leader.exp().where(below_leader > _LEAST_POWER, 0)
    others = powers.scatter_(1, leader, 0).sum(1, keepdim=True)
    return below_leader.sub_(others.log1p_())


def _is_in_top(outputs: Tensor, true_class: Tensor) -> Tensor:
    """A class that got no vote at all is never among the best."""
    true_output = outputs.gather(1, true_class)
    is_lower_class = torch.arange(outputs.shape[1], device=outputs.device).unsqueeze(1) < true_class
    ahead = torch.where(is_lower_class, outputs >= true_output, outputs > true_output).sum(1)
    return (ahead < TOP) & (true_output.squeeze(1) > -torch.inf)


def _count_classes(classes: Tensor, counted: Tensor, n_classes: int) -> Tensor:
    """Return how many `counted` rows each class has, as (problems, classes)."""
    counts = classes.new_zeros((len(classes), n_classes))
    return counts.scatter_add_(1, classes.clamp_min(0), counted.long())


def _ranking(scores: Tensor, labels: Tensor, n_true: Tensor) -> tuple[Tensor, Tensor]:
    """Return the AUROC and the average precision, as means over the classes that have both kinds of row.

    A row is a positive of one line of scores at most. Each score becomes an integer key that sorts by line,
    and then as the score does, so that one sort and a few searches rank every positive within its own line.
    """
    n_lines = scores.shape[1]
    known = labels >= 0
    n_known = known.sum(1, keepdim=True)
    n_positive = n_true[:, -n_lines:]
    line_of_row = labels - int(n_lines == 1)
    is_positive = line_of_row >= 0
    line_of_row = line_of_row.clamp_min(0)

    bits = (scores + 0.0).view(torch.int32)  # the sum turns −0 into 0
    keys = bits.where(bits >= 0, bits ^ 0x7FFFFFFF).long()
    keys += torch.arange(n_lines, device=keys.device).unsqueeze(1) << 32
    last_key = n_lines << 32
    row_keys = keys.gather(1, line_of_row.unsqueeze(1)).squeeze(1)
    all_keys = keys.masked_fill_(~known.unsqueeze(1), last_key).flatten(1).sort().values
    positive_keys = row_keys.where(is_positive, last_key).sort().values

    rows_before = line_of_row * n_known
    positives_before = (n_positive.cumsum(1) - n_positive).gather(1, line_of_row)
    rows_under = torch.searchsorted(all_keys, row_keys) - rows_before
    rows_not_above = torch.searchsorted(all_keys, row_keys, right=True) - rows_before
    positives_under = torch.searchsorted(positive_keys, row_keys) - positives_before
    positives_not_above = torch.searchsorted(positive_keys, row_keys, right=True) - positives_before

    positives = n_positive.gather(1, line_of_row).double()
    negatives_beaten = (rows_under - positives_under + rows_not_above - positives_not_above).double() / 2
    auroc = negatives_beaten / (n_known - positives)
    precision = (positives - positives_under) / (n_known - rows_under)
    counts = is_positive & (positives < n_known)
    n_defined = ((n_positive > 0) & (n_positive < n_known)).sum(1)
    means = (torch.stack([auroc, precision]) / positives).where(counts, 0).sum(2) / n_defined
    return means[0], means[1]
