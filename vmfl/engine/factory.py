"""Makes instances of one run's model, all with the same initial weights."""

import gc
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.interface import Interface
from vmfl.engine.pretrained import FrozenBase, has_adapter
from vmfl.engine.python_state import describe, faithful_copy, reachable
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.nested import tensors_in

CPU = torch.device("cpu")


class ModuleFactory:
    """Calls the user's factory again for each instance, since a copy can lose what a factory sets up."""

    def __init__(
        self,
        build: Callable[[], nn.Module],
        seed: int,
        inputs: Tensor,
        initialize: Callable[[nn.Module], None],
        interface: Interface = Interface(),
        bases: MutableMapping[str, Tensor] | None = None,
    ) -> None:
        """`inputs` are a few samples. `initialize` loads the weights to start from, if any were given.

        `bases` is where factories keep the tensors of frozen bases, so that equal ones exist once.
        """
        self._build, self._seed, self._inputs, self._initialize = build, seed, inputs, initialize
        self._interface, self._bases = interface, {} if bases is None else bases
        self._given: nn.Module | None = None
        self.base: FrozenBase | None = None
        first = self._built()
        if has_adapter(first):  # too large to build again, and it keeps the precision that it was loaded in
            self._adopt(first)
            held_by_the_user = weakref.ref(first)
            del first
            gc.collect()  # which frees its base, if another run has brought an equal one
            self._given, self._convert = held_by_the_user(), False
            return
        second = self._built()
        # A user may give a module instead of a factory, or a factory that wraps one. That module must stay untouched.
        is_given = not {*map(id, _tensors(first))}.isdisjoint(map(id, _tensors(second)))
        self._unused = [first, second]
        self._given = first if is_given else None
        dtypes = {tensor.dtype for tensor in _tensors(first)}
        # The samples are float32. A model with float64 tensors keeps them if it can, and one with half precision only
        # if it must. Any other is converted.
        keeps_float64 = torch.float64 in dtypes and self._runs(convert=False)
        needs_halves = bool(dtypes & {torch.float16, torch.bfloat16}) and not self._runs(convert=True)
        self._convert = not (keeps_float64 or needs_halves)

    def _adopt(self, module: nn.Module) -> None:
        """All instances are then copies of it, around one base."""
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise VmflError("the adapter has no parameter to train: load it with is_trainable=True")
        self.base = FrozenBase(module, self._bases)
        self.original = self.base.copy_around(module, CPU)
        self.original.zero_grad()
        self._initialize(self.original)

    @cached_property
    def original(self) -> nn.Module:
        """An instance on the CPU that is never run or changed."""
        module = self._prepared(self._next())
        if any(parameter.is_complex() and parameter.requires_grad for parameter in module.parameters()):
            raise VmflError("the model has complex weights: store them as pairs of reals (torch.view_as_complex)")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise VmflError("the model has no parameter to train")
        if self._given is not None:
            self._refuse_ties_to_the_given_module(self._given, self._connected(faithful_copy(module)))
        return module

    def fresh(self, device: torch.device = CPU) -> nn.Module:
        """A new instance, which shares nothing with any other, except for a frozen base."""
        if self.base:
            return self.copy(device)
        original, module = self.original, self._prepared(self._next())
        for tensor, start in zip(_tensors(module), _tensors(original), strict=True):
            tensor.detach().copy_(start)  # the factory may draw from a generator that vmfl cannot seed
        return self._connected(module).to(device)

    def copy(self, device: torch.device = CPU) -> nn.Module:
        """Quicker than `fresh`. For what the audit checks, or does not depend on."""
        if self.base:
            return self._connected(self.base.copy_around(self.original, device))
        try:
            module = faithful_copy(self.original)
        except (TypeError, RuntimeError):  # it holds something that cannot be copied
            return self.fresh(device)
        return self._connected(module).to(device)

    def _connected(self, module: nn.Module) -> nn.Module:
        """It then takes a batch as one tensor."""
        self._interface.attach(module)
        return module

    def outputs_of(self, module: nn.Module) -> object:
        with private_generators(CPU):
            seed_generators(0, CPU)
            return try_on(module, self._inputs, self._interface)

    def refuse_a_loss_tied_to_the_given_module(self, loss: Callable, targets: Tensor) -> None:
        """Such a loss would go on reading the module that was given, which never trains."""
        if self._given is None:
            return
        parts = {id(part) for _, part in reachable(self._given) if isinstance(part, (nn.Module, Tensor, dict, list))}
        reached = {id(part) for _, part in reachable(loss, outside=True)}
        if parts.isdisjoint(reached):
            return
        through_globals = reached - {id(part) for _, part in reachable(loss)}
        if through_globals & {*map(id, self._given.parameters())} or self._reads_the_module(self._given, loss, targets):
            raise VmflError(
                "the loss reads the model that was given, but vmfl trains copies of it: "
                "let the model return all that the loss needs, as in `return scores, penalty`"
            )

    def _reads_the_module(self, given: nn.Module, loss: Callable, targets: Tensor) -> bool:
        """Whether a copy of the loss that is tied to the running module gives other values than a copy that is not."""
        module, tied = faithful_copy((given, loss))
        with private_generators(CPU), torch.no_grad():
            module = self._connected(self._prepared(module.cpu()))
            for parameter in module.parameters():
                parameter.add_(0.01)
            outputs, values = module.train()(self._inputs.clone()), []
            for function in (tied, faithful_copy(loss)):
                seed_generators(0, CPU)
                try:
                    values.append(describe(function(outputs, targets.clone())))
                except Exception as error:  # such as for an attribute that only a forward pass sets
                    values.append({"error": type(error).__name__})
        return values[0] != values[1]

    def _refuse_ties_to_the_given_module(self, given: nn.Module, copy: nn.Module) -> None:
        trained = [one for one in given.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)]
        with torch.enable_grad():
            outputs = [output.sum() for output in tensors_in(self.outputs_of(copy)) if output.requires_grad]
        gradients = torch.autograd.grad(outputs, trained, allow_unused=True) if outputs and trained else ()
        if any(gradient is not None for gradient in gradients):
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
        try:
            return (module if self._given is None else faithful_copy(module)).cpu()
        except TypeError as error:
            raise VmflError(f"the model cannot be copied ({error}): give a function that builds it") from error

    def _runs(self, convert: bool) -> bool:
        """Whether the model takes the samples, as it is or converted to float32."""
        module = self._connected(self._next())
        with suppress(VmflError), torch.no_grad():
            self.outputs_of(module.float() if convert else module)
            return True
        return False

    def _prepared(self, module: nn.Module) -> nn.Module:
        if self._convert:
            module.float()
        module.zero_grad()
        for buffer in module.buffers():
            if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
                buffer.data = buffer.contiguous()  # one made by `expand` could not be written to
        if any(map(nn.parameter.is_lazy, _tensors(module))):  # its first forward pass makes its weights
            with private_generators(CPU), torch.no_grad(), self._interface.attach(module):
                seed_generators(self._seed, CPU)
                try_on(module, self._inputs, self._interface)
        self._initialize(module)
        return module


def try_on(module: nn.Module, inputs: Tensor, interface: Interface) -> object:
    """The module's outputs in evaluation mode, or an error that gives the shapes."""
    try:
        return module.train().eval()(inputs.clone())
    except Exception as error:
        if packing := interface.packing:
            advice = "; list columns that it does not take in the task's ignore_columns" * isinstance(error, TypeError)
            raise VmflError(f"the model does not fit the inputs {packing} ({brief(error)}){advice}") from error
        first = next((tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)), None)
        shapes = (
            f"a sample is {inputs.dtype} of shape {tuple(inputs.shape[1:])}, and its first weight has shape {first}"
        )
        raise VmflError(f"the model does not fit the data: {shapes} ({brief(error)})") from error


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
