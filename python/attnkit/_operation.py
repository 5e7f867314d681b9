"""What every operation tells the frameworks about itself."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, Framework
from attnkit.masks import Mask


class Operation(ABC):
    """One call of a computation and of its derivative, written once for every framework.

    Its arrays, of which some may be None, come apart from it as `inputs`. So the framework alone
    keeps them for the backward, and a tracer can make the call anew from its settings and mask.
    """

    __slots__ = ("framework", "mask", "settings")

    name: ClassVar[str]
    setting_types: ClassVar[Mapping[str, object]] = {}
    # For the last settings, which a saved program or a direct caller of the operator may leave out.
    setting_defaults: ClassVar[Mapping[str, object]] = {}
    result_count: ClassVar[int] = 2
    # Whether `backward` reads the results. If not, the caller may overwrite them.
    keeps_results: ClassVar[bool] = True
    # The inputs that it changes in place.
    written: ClassVar[Sequence[int]] = ()
    # The inputs that start with a batch axis, like the results, and those that the batch shares.
    per_batch: ClassVar[Container[int]] = ()
    shared: ClassVar[Container[int]] = ()

    def __init__(
        self, framework: Framework, settings: Sequence[Any] = (), mask: Mask | None = None
    ) -> None:
        self.framework, self.settings, self.mask = framework, settings, mask

    @abstractmethod
    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        """Sizes may be symbolic. A result that is not needed may be None."""

    @abstractmethod
    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]: ...

    @abstractmethod
    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        """One gradient, or None, for each input. An unused result has None in `upstream`."""

    def flat_mask(self, like: Array) -> tuple[list[int], list[Array]]:
        """What `Mask.from_flat` takes, on the device of `like`. No mask has no codes."""
        codes, arrays = ([], []) if self.mask is None else self.mask.flat()
        return codes, [self.framework.place(x.name, x.value, like) for x in arrays]

    def empty_gradient(self, like: Array) -> Array:
        """Has the layout of the gradient that `backward` gives for this input."""
        return self.framework.empty_like(like)

    def refuse_gradients(self, wanted: Sequence[bool]) -> None:  # noqa: B027
        """Raises if `backward` could not give one of these."""

    def expect_backward(self) -> None:  # noqa: B027
        """Changes the settings, so that the results hold all that `backward` can make use of."""

    def public(self, results: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        """The part of the results, or of their gradients, that the caller sees."""
        return tuple(results)

    def forward_and_keep(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """The `forward` of an object that may also get a call of `backward`, with these results."""
        return self.forward(inputs)

    def explain(self, inputs: Sequence[Array]) -> str:
        raise NotImplementedError(f"{self.name} has one kernel")


class SoftmaxOperation(Operation):
    """Its results are `out` and `lse`, and its last setting is `with_lse_terms`.

    That gives `lse` a last axis of three: itself, and the two terms that hold it when it is huge.
    """

    __slots__ = ()

    setting_defaults: ClassVar = {"with_lse_terms": False}

    def expect_backward(self) -> None:
        self.settings = (*self.settings[:-1], True)

    def public(self, results: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        out, lse = results[:2]
        if lse is None or not with_lse:
            return out, None
        return out, lse[..., 0] if self.settings[-1] else lse


class Inference(Operation):
    """An operation with no derivative."""

    __slots__ = ()

    input_names: ClassVar[Sequence[str]]
    # The function that does the same with gradients.
    instead: ClassVar[str]

    def refuse_gradients(self, wanted: Sequence[bool]) -> None:
        for name, is_wanted in zip(self.input_names, wanted, strict=True):
            if is_wanted:
                raise NotImplementedError(
                    f"{name}: requires a gradient, but {self.name} has none; call it under "
                    f"torch.no_grad() or on jax.lax.stop_gradient(...), or use {self.instead}"
                )

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        self.refuse_gradients(wanted)
        return (None,) * len(inputs)
