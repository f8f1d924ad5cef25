"""How much arithmetic and memory a forward pass takes, counted from the operations that it runs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from vmfl.engine.batching import VISIBLE_DROPOUT, WRITTEN_OUT_ATTENTION
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.intercept import Intercept
from vmfl.engine.noise import keyed_noise
from vmfl.utils.nested import tensors_in


class Observer(TorchDispatchMode):
    """Sees each operation below autograd and `vmap`, as "Extending PyTorch" describes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it would import the compiler, which takes a second."""
        return False


class NewBytes(Observer):
    """Adds up the size of every new tensor."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {_address(tensor) for tensor in tensors_in((args, kwargs))}
        self.total += sum(tensor.nbytes for tensor in tensors_in(result) if _address(tensor) not in {None, *given})
        return result


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_nested else None


def flops_per_sample(module: nn.Module, x: Tensor) -> float:
    """Of a forward pass on the CPU: the matrix products and convolutions, as torch counts them."""
    from torch.utils.flop_counter import flop_registry

    class Count(Observer):
        flops = 0

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if function.overloadpacket in flop_registry:
                self.flops += flop_registry[function.overloadpacket](*args, **(kwargs or {}), out_val=result)
            return result

    # Torch has no formula for the CPU's fused attention and recurrent kernels, so both are run as plain products.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    rules = Intercept(WRITTEN_OUT_ATTENTION, VISIBLE_DROPOUT, keyed_noise(torch.tensor(0)))
    with private_generators(x.device), torch.no_grad(), unfused, Count() as count, rules:
        seed_generators(0, x.device)
        module.train()(x.clone())
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return count.flops / len(x) or 2.0 * trained
