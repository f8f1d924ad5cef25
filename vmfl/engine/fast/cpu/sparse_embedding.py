"""An embedding's gradient goes straight into the rows that were looked up, and no table of zeros is built around it."""

from collections.abc import Sequence

from torch import Tensor

from vmfl.engine.fast.cpu.padded_gradients import update_directly
from vmfl.engine.fast.cpu.replay import Rewriting
from vmfl.engine.fast.cpu.trace import Op, Trace, aten, changed_by


def sparse_updates(trace: Trace) -> None:
    """Rewrite each such gradient that only the optimiser reads."""
    update_directly(trace, aten.embedding_dense_backward.default, _of_the_rows)


def _of_the_rows(trace: Trace, made: Op, update: Op) -> Op | None:
    grad, indices, _, padding, by_frequency = made.args
    target, table, _, rows = (trace.tensors[value.number] for value in (*update.args, grad))
    if by_frequency or not (table.is_contiguous() and target.is_contiguous() and target.shape[2:] == rows.shape[-1:]):
        return None
    return update._replace(function=add_rows, args=(update.args[0], grad, indices, update.args[2], padding))


def add_rows(target: Tensor, grad: Tensor, indices: Tensor, scale: Tensor, padding: int) -> Tensor:
    """`indices` count through the lanes' tables, laid end to end. A replay calls this, in TorchScript."""
    rows = indices.flatten().long()
    steps = grad.reshape(len(rows), -1) * scale.view(-1, 1)[rows // target.size(1)]
    if padding >= 0:
        steps.masked_fill_((rows == padding)[:, None], 0)
    # Each row's steps are summed first: added to the weights one by one, small ones would be rounded away.
    distinct, place, _ = aten._unique2(rows, True, True, False)
    sums = steps.new_zeros([len(distinct), steps.size(1)]).index_add_(0, place, steps)
    return target.flatten(0, 1).index_add_(0, distinct, sums)


class SparseEmbedding(Rewriting):
    name = "sparse_embedding"

    def rewrite(self, traces: Sequence[Trace], growth: float) -> bool:
        return changed_by(sparse_updates, traces)


ACCELERATION = SparseEmbedding
