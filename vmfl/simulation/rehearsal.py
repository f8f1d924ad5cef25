"""Before round 1, an algorithm's methods are tried on a made-up client, so that a mistake gets a clear error."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vmfl.algorithms.protocol import Client, Reply
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.nested import leaves, map_tensors, tensors_in


def tried(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """What the method of this name returns for copies of the arguments."""
    copies = map_tensors(lambda tensor: tensor.detach().clone(), arguments)
    tensors = tensors_in(copies)
    writes_before = [tensor._version for tensor in tensors]
    try:
        result = method(*copies)
    except VmflError:
        raise
    except Exception as error:
        raise VmflError(f"the algorithm's {name} raised {brief(error)}") from error
    if writes_before != [tensor._version for tensor in tensors]:
        raise VmflError(
            f"the algorithm's {name} changes a tensor that it was given, which other clients may share: "
            "write a = a + b, not a += b"
        )
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves(result)):
        raise VmflError(f"an algorithm's {name} must return only tensors or numbers, so that clients can be stacked")
    return result


def check_reads_no_loss(name: str, method: Callable[..., Any], client: Client, *arguments: Any) -> None:
    """Without `reads_loss`, a client's loss is NaN. That must not show in the result."""
    clients = client, client._replace(loss=client.loss * torch.nan)
    with_loss, without = (
        sum(int(tensor.isnan().sum()) for tensor in tensors_in(tried(name, method, one, *arguments))) for one in clients
    )
    if without > with_loss:
        raise VmflError(f"the algorithm's {name} uses client.loss, so its class must set reads_loss = True")


def check_params(name: str, given: Any, params: Mapping[str, Tensor], whole: bool = True) -> None:
    """`given` must be shaped as the parameters are. Unless `whole`, it may lack some."""
    if not isinstance(given, Mapping):
        raise VmflError(
            f"an algorithm's {name} must give tensors by their parameters' names, not {type(given).__name__}"
        )
    for key in [*params, *given] if whole else given:
        if key not in params:
            raise VmflError(f"the algorithm's {name} gives '{key}', which is not a parameter of the model")
        if key not in given:
            raise VmflError(f"the algorithm's {name} gives nothing for the parameter '{key}'")
        if _shapes(given[key]) != params[key].shape:
            raise VmflError(f"the algorithm's {name} must give '{key}' the shape {tuple(params[key].shape)}")


def check_reply(reply: Any, client: Client) -> None:
    if not isinstance(reply, Reply):
        raise VmflError("an algorithm's finish must return Reply(update), with a tensor for each parameter")
    check_params("finish", reply.update, client.received.params)
    if reply.state is not None:
        _check_state("finish", reply.state, "init_client", client.state)


def check_combined(combined: Any, client: Client) -> None:
    if not (isinstance(combined, tuple) and len(combined) == 2):
        raise VmflError("an algorithm's combine must return (the server's state, the update)")
    _check_state("combine", combined[0], "init_server", client.server)
    check_params("combine", combined[1], client.received.params)


def _check_state(name: str, state: Any, init: str, first: Any) -> None:
    if _shapes(state) != _shapes(first):
        raise VmflError(f"the state from an algorithm's {name} must have the names and shapes of {init}'s")

    def check_type(old: Tensor, new: Tensor) -> None:
        if not torch.can_cast(new.dtype, old.dtype):
            raise VmflError(f"the algorithm's {name} puts {new.dtype} into a state that {init} made {old.dtype}")

    map_tensors(check_type, first, state)


def _shapes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _shapes(item) for name, item in value.items()}
    return [*map(_shapes, value)] if isinstance(value, (tuple, list)) else getattr(value, "shape", None)
