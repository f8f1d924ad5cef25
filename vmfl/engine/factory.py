"""Makes instances of one run's model, all with the same initial weights."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.python_state import faithful_copy
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.nested import tensors_in

CPU = torch.device("cpu")


class ModuleFactory:
    """Calls the user's factory again for each instance, since a copy can lose what a factory sets up."""

    def __init__(
        self, build: Callable[[], nn.Module], seed: int, inputs: Tensor, initialize: Callable[[nn.Module], None]
    ) -> None:
        """`inputs` are a few samples. `initialize` loads the weights to start from, if any were given."""
        self._build, self._seed, self._inputs, self._initialize = build, seed, inputs, initialize
        first, second = self._built(), self._built()
        # A user may give a module instead of a factory, or a factory that wraps one. That module must stay untouched.
        self._must_copy = not {*map(id, _tensors(first))}.isdisjoint(map(id, _tensors(second)))
        self._unused = [first, second]
        self._given = [tensor for tensor in _tensors(first) if self._must_copy and tensor.requires_grad]
        self._keeps_float64 = any(tensor.dtype == torch.float64 for tensor in _tensors(first)) and self._runs_as_built()

    @cached_property
    def original(self) -> nn.Module:
        """An instance on the CPU that is never run or changed."""
        module = self._prepared(self._next())
        if any(tensor.is_complex() for tensor in _tensors(module)):
            raise VmflError("the model has complex weights: store them as pairs of reals (torch.view_as_complex)")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise VmflError("the model has no parameter to train")
        if self._given:
            self._refuse_ties_to_the_given_module(faithful_copy(module))
        return module

    def fresh(self) -> nn.Module:
        """A new instance on the CPU, which shares nothing with any other."""
        original, module = self.original, self._prepared(self._next())
        for tensor, start in zip(_tensors(module), _tensors(original), strict=True):
            tensor.detach().copy_(start)  # the factory may draw from a generator that vmfl cannot seed
        return module

    def copy(self) -> nn.Module:
        """Quicker than `fresh`. For what the audit checks, or does not depend on."""
        try:
            return faithful_copy(self.original)
        except (TypeError, RuntimeError):  # it holds something that cannot be copied
            return self.fresh()

    def _refuse_ties_to_the_given_module(self, copy: nn.Module) -> None:
        with private_generators(CPU), torch.enable_grad():
            outputs = [output.sum() for output in tensors_in(try_on(copy, self._inputs)) if output.requires_grad]
        if outputs and any(one is not None for one in torch.autograd.grad(outputs, self._given, allow_unused=True)):
            raise VmflError(
                "the model reaches its own layers through a global variable, so a copy of it would not train them: "
                "give a function that builds it"
            )

    def _built(self) -> nn.Module:
        with private_generators(CPU):
            seed_generators(self._seed, CPU)
            return self._build()

    def _next(self) -> nn.Module:
        module = self._unused.pop() if self._unused else self._built()
        return (faithful_copy(module) if self._must_copy else module).cpu()

    def _runs_as_built(self) -> bool:
        """Whether a model with float64 tensors takes float32 samples. If not, it is converted to float32."""
        with suppress(RuntimeError), private_generators(CPU), torch.no_grad():
            self._next().eval()(self._inputs.clone())
            return True
        return False

    def _prepared(self, module: nn.Module) -> nn.Module:
        if not self._keeps_float64:
            module.float()
        if any(map(nn.parameter.is_lazy, _tensors(module))):  # its first forward pass makes its weights
            with private_generators(CPU), torch.no_grad():
                seed_generators(self._seed, CPU)
                try_on(module, self._inputs)
        self._initialize(module)
        return module


def try_on(module: nn.Module, inputs: Tensor) -> object:
    """The module's outputs in evaluation mode, or an error that gives the shapes."""
    try:
        return module.eval()(inputs.clone())
    except Exception as error:
        first = next((tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)), None)
        shapes = (
            f"a sample is {inputs.dtype} of shape {tuple(inputs.shape[1:])}, and its first weight has shape {first}"
        )
        raise VmflError(f"the model does not fit the data: {shapes} ({brief(error)})") from error


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
