"""Estimates the probability that a caption's CIDEr is above the lowest quartile of its model's validation captions.

A caption's log-probability alone misses generic captions, which are likely and still wrong. The model is therefore
linear in three groups of inputs that decoding has already computed: the log-probability and length, the set of tokens,
and the image's pooled features.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.text.vocabulary import PAD

LOW_QUALITY_QUANTILE = 0.25
MIN_CALIBRATION_IMAGES = 50

_STATISTIC_COUNT = 3
# Ridge penalties, for input groups scaled to a mean squared norm of 1. Chosen on COCO's validation split.
_STATISTIC_PENALTY = 1.0
_TOKEN_PENALTY = 20.0
_POOLED_PENALTY = 10.0
_NEWTON_STEP_COUNT = 25
_PLATT_PENALTY = 0.01  # keeps the slope finite on separable data


class ConfidenceModel(nn.Module):
    """A logistic model of caption quality. `fit` solves for its weights without gradient descent."""

    weight: Tensor  # [statistics + vocabulary + pooled]
    bias: Tensor

    def __init__(self, vocabulary_size: int, pooled_width: int) -> None:
        super().__init__()
        self._group_widths = [_STATISTIC_COUNT, vocabulary_size, pooled_width]
        self.register_buffer("weight", torch.zeros(sum(self._group_widths)))
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, pooled: Tensor, token_ids: Tensor, log_probabilities: Tensor) -> Tensor:
        """Return confidences [images, captions] in [0, 1].

        `pooled` is [images, pooled], `token_ids` [images, captions, length] and `log_probabilities` [images, captions].
        """
        statistics, tokens = self._build_caption_inputs(token_ids, log_probabilities)
        statistic_weight, token_weight, pooled_weight = self.weight.split(self._group_widths)
        image_logits = pooled.float() @ pooled_weight + self.bias
        return (statistics @ statistic_weight + tokens @ token_weight + image_logits[:, None]).sigmoid()

    def fit(self, pooled: Tensor, token_ids: Tensor, log_probabilities: Tensor, cider: Tensor) -> Tensor:
        """Fit to one caption for each image: [images, pooled], [images, length], [images] and [images], on the CPU.

        Ridge regression predicts the rank of `cider`, which has less noise than the binary label. Platt scaling is
        fitted to its leave-one-out predictions. Returns the leave-one-out confidences, [images].
        """
        statistics, tokens = self._build_caption_inputs(token_ids, log_probabilities)
        groups = [statistics, tokens, pooled.float()]
        scales = torch.cat(
            [
                _compute_column_scales(statistics, _STATISTIC_PENALTY),
                (tokens.var(0).sum() * _TOKEN_PENALTY).rsqrt().expand(tokens.shape[1]),
                _compute_column_scales(pooled.float(), _POOLED_PENALTY),
            ]
        )
        inputs = torch.cat(groups, dim=1)
        is_varying = (inputs != inputs[0]).any(0)
        means = inputs[:, is_varying].double().mean(0)
        design = (inputs[:, is_varying] - means) * scales[is_varying]
        ranks = (cider[:, None] > cider).double().mean(1)
        coefficients, predictions = _fit_ridge(design, ranks - ranks.mean())

        is_above_quantile = cider > cider.quantile(LOW_QUALITY_QUANTILE)
        slope, intercept = _fit_platt_scaling(predictions, is_above_quantile)
        weight = slope * coefficients * scales[is_varying]
        self.weight.zero_()
        self.weight[is_varying] = weight.float()
        self.bias.copy_(intercept - weight @ means)
        return (slope * predictions + intercept).sigmoid()

    def _build_caption_inputs(self, token_ids: Tensor, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the statistics [..., 3], and whether each token occurs [..., vocabulary]."""
        lengths = (token_ids != PAD).sum(-1).clamp(min=1)
        statistics = torch.stack([log_probabilities, log_probabilities / lengths, lengths], dim=-1)
        tokens = statistics.new_zeros(*lengths.shape, self._group_widths[1]).scatter_(-1, token_ids, 1)
        tokens[..., PAD] = 0
        return statistics, tokens


def _compute_column_scales(values: Tensor, penalty: float) -> Tensor:
    """Scale each column of `values` [rows, columns] so that a ridge penalty of 1 acts as `penalty` on the group."""
    variances = values.var(0)
    return ((variances + 0.1 * variances.median()) * values.shape[1] * penalty).rsqrt()


def _fit_ridge(design: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coefficients [columns] at penalty 1, and each row's leave-one-out prediction [rows]."""
    gram = design.T @ design + torch.eye(design.shape[1])
    solution = torch.cholesky_solve(design.T, torch.linalg.cholesky(gram))
    coefficients = solution @ targets
    leverages = (design * solution.T).sum(1)
    return coefficients, (design @ coefficients - leverages * targets) / (1 - leverages)


def _fit_platt_scaling(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope and the intercept of a logistic regression of `labels` [rows] on `scores` [rows]."""
    design = functional.pad(scores[:, None], (0, 1), value=1)
    parameters = torch.zeros(2, dtype=design.dtype)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = (design @ parameters).sigmoid()
        gradient = design.T @ (probabilities - labels.double()) + _PLATT_PENALTY * parameters
        hessian = design.T * (probabilities * (1 - probabilities)) @ design + _PLATT_PENALTY * torch.eye(2)
        parameters -= torch.linalg.solve(hessian, gradient)
    return parameters[0], parameters[1]
