"""On a very small image, `channels_last` crops a kernel to the taps that meet it. Only those then need an update."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from vmfl.engine.fast.cpu.padded_gradients import update_directly
from vmfl.engine.fast.cpu.replay import Rewriting
from vmfl.engine.fast.cpu.trace import Op, Trace, aten, changed_by


def _of_the_taps(trace: Trace, padding: Op, update: Op) -> Op | None:
    """Both are [lanes, out, height, width, channels], once the channels are moved to the end."""
    (grad, amounts, *fill), (target, whole, scale) = padding.args, update.args
    padded, whole = (trace.tensors[value.number] for value in (*padding.outputs, whole) if value)
    around_taps = len(amounts) == 6 and amounts[:2] == [0, 0] and min(amounts) >= 0 and not any(fill)
    if around_taps and whole.dim() == 5 and whole.movedim(2, -1).is_set_to(padded):
        return update._replace(function=add_to_taps, args=(target, grad, scale, amounts[4], amounts[2]))
    return None


def add_to_taps(target: Tensor, grad: Tensor, scale: Tensor, top: int, left: int) -> Tensor:
    """A replay calls this, in TorchScript."""
    target.movedim(2, -1).narrow(2, top, grad.size(2)).narrow(3, left, grad.size(3)).addcmul_(grad, scale)
    return target


class CroppedKernels(Rewriting):
    name = "cropped_kernels"

    def rewrite(self, traces: Sequence[Trace], growth: float) -> bool:
        return changed_by(partial(update_directly, padding=aten.constant_pad_nd.default, direct=_of_the_taps), traces)


ACCELERATION = CroppedKernels
