"""The losses, which a model may have to score a text or a label."""

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary
from hlprims.onnx.operators.table import operator, standard
from hlprims.problems import guards
from hlprims.problems.checks import one_of


@operator("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    if x.ndim < 2 or not guards.agree(labels.shape, (x.shape[0], *x.shape[2:])):
        raise ValueError(f"labels of shape {labels.shape} do not suit scores of {x.shape}")
    labels, zero = ops.cast(labels, "int64"), constant(0, x.dtype)
    is_ignored = constant(False) if ignore_index is None else binary("equal", labels, ignore_index)
    classes = ops.checked_indices(ops.where(is_ignored, constant(0), labels), x.shape[1])
    (picked,) = standard("GatherElements", x, ops.unsqueeze(classes, [1]), axis=1)
    weights = ops.take(weights, classes, 0) if weights else constant(1, x.dtype)
    terms = binary("mul", binary("mul", ops.reshape(picked, labels.shape), weights), -1)
    losses = ops.where(is_ignored, zero, terms)
    if one_of("reduction", reduction, ("none", "sum", "mean")) == "none":
        return losses
    counted = ops.expand(ops.where(is_ignored, zero, weights), labels.shape)
    total, count = (ops.reduce(each, "sum", None, False) for each in (losses, counted))
    return total if reduction == "sum" else binary("div", total, count)


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    (logs,) = standard("LogSoftmax", x, axis=1)
    options = {"ignore_index": ignore_index, "reduction": reduction}
    return [_negative_log_likelihood(logs, labels, weights, **options), logs]  # type: ignore[arg-type]
