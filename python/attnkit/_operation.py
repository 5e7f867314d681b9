"""How an operation declares its inputs, settings and results. Every adapter works from this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from attnkit._frameworks import Array, Arrays, Backward, Framework
from attnkit._frameworks.axes import HEADS, SHARED, TOKENS, Axes
from attnkit._frameworks.base import Shape
from attnkit._frameworks.rehearsal import REHEARSAL, stand_ins
from attnkit.masks import Mask


class Input(NamedTuple):
    """An array that an operation reads."""

    # Whether mixed precision casts it.
    autocast: bool = False
    # Whether it may be a list or a host array, and whether the values of such a one are checked.
    from_host: bool = False
    checked: bool = False
    # Without them, vmap runs the slices of a call in turn, and no call is sharded.
    axes: Axes | None = None
    # Whether None leaves it out even though its parameter has no default.
    optional: bool = False


OPERAND = Input(autocast=True, axes=TOKENS)
OFFSETS = Input(from_host=True, axes=SHARED)
PER_HEAD = Input(from_host=True, axes=HEADS)


def checked(axes: Axes) -> Input:
    return Input(from_host=True, checked=True, axes=axes)


class Result(NamedTuple):
    """An array that an operation makes."""

    # The flag that requests it. Without one, every call does.
    requested_by: str | None = None
    differentiable: bool = True
    # Whether the operation had been released without it, so that its operator cannot return it.
    added_later: bool = False
    axes: Axes = TOKENS
    # The input whose shape and axes it has, if it is a kind of gradient.
    like: str | None = None


@cache
def _d(name: str) -> str:
    """The name of a gradient. A string made anew would be hashed and compared at every call."""
    return "d_" + name


# By name.
OPERATIONS: dict[str, type["Operation"]] = {}


class Operation(ABC):
    """One call of a computation and of its derivative, written once for every framework.

    Arrays travel apart from it, in dictionaries by name. So the framework alone keeps them for the
    backward, and a tracer can make the call anew from its settings, request and mask. The native
    functions take the same names, with `d_` before that of a gradient.

    Saved PyTorch programs hold the order of the three declarations, so only ever append to them.
    """

    # Of its PyTorch operator and, unless `function` is given, of its native function.
    name: ClassVar[str]
    function: ClassVar[str]
    INPUTS: ClassVar[Mapping[str, Input]]
    # With their types. A name that is an input too is the setting when its value is a number.
    SETTINGS: ClassVar[Mapping[str, object]] = {}
    RESULTS: ClassVar[Mapping[str, Result]] = {"out": Result(), "lse": Result("return_lse")}
    # The input that decides the framework and the device.
    leader: ClassVar[str] = "q"
    # The inputs that it changes in place.
    written: ClassVar[tuple[str, ...]] = ()
    # The input whose dtype, if it has one of them, mixed precision takes in place of its own.
    dtype_from: ClassVar[str] = ""
    # Whether `backward` reads the differentiable results. If not, the caller may overwrite them.
    keeps_results: ClassVar[bool] = True

    # `entry_point` sets it. It takes the public function's arguments and any other settings, and
    # gives the call and its inputs, which are still to be prepared.
    describe: ClassVar[Callable[..., tuple["Operation", Arrays]]]
    without_gradient: ClassVar[tuple[str, ...]]
    _mask_words: Sequence[object] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPERATIONS[cls.name] = cls
            cls.function = vars(cls).get("function", cls.name)
            cls.without_gradient = tuple(n for n, x in cls.RESULTS.items() if not x.differentiable)

    def __init__(
        self,
        framework: Framework,
        settings: dict[str, Any],
        requested: tuple[str, ...] = (),
        mask: Mask | None = None,
    ) -> None:
        """`settings` may leave out those that are None, false or 0."""
        self.framework, self.settings = framework, settings
        self.requested, self.mask = requested, mask

    @classmethod
    def inputs_of(cls, count: int) -> Mapping[str, Input]:
        """Only an operation on any number of arrays needs to know how many there are."""
        return cls.INPUTS

    @classmethod
    def axes_of(cls, name: str, ranks: Mapping[str, int]) -> Axes | None:
        """Of an input or a result, or its gradient, in a call whose inputs have these ranks."""
        declared = cls.INPUTS.get(name) or cls.RESULTS.get(name)
        axes = None if declared is None else declared.axes
        is_packed = "cu_seqlens" in ranks or "cu_seqlens_q" in ranks
        return axes.packed() if is_packed and axes is not None else axes

    def prepare(self, inputs: Arrays, out: Array = None) -> None:
        """Turns the caller's arguments into the arrays that the call reads.

        An earlier `out` tells which dtype mixed precision gave them.
        """
        framework = self.framework
        from_host: Arrays = {}
        for name, value in list(inputs.items()):
            declared = self.INPUTS[name]
            if declared.from_host:
                inputs[name] = framework.place(name, value, inputs[self.leader])
                if declared.checked and inputs[name] is not value:
                    from_host[name] = value
            elif name in self.written:
                inputs[name] = framework.adopt_writable(name, value)
            else:
                inputs[name] = framework.adopt(name, value)
        if cast := {name: x for name, x in inputs.items() if self.INPUTS[name].autocast}:
            like = inputs.get(self.dtype_from, out)
            inputs.update(zip(cast, framework.autocast((*cast.values(),), like), strict=True))
        self.complete(inputs)
        if from_host and framework.uploads_for(inputs[self.leader]):
            self.rehearse(stand_ins(inputs, from_host))

    def rehearse(self, outlines: Arrays) -> None:
        """Runs the native checks alone."""
        type(self)(REHEARSAL, self.settings, ("out",), self.mask).forward(outlines)

    def complete(self, inputs: Arrays) -> None:  # noqa: B027
        """Adds the settings and inputs that follow from the caller's."""

    @abstractmethod
    def empty_results(self, inputs: Arrays) -> Arrays:
        """A result that is not needed may be None or absent. Sizes may be symbolic."""

    def empty_out_and_lse(self, q: Array, values: Shape, lse_dtype: str | None = None) -> Arrays:
        """With `with_lse_terms`, there is an lse whether or not the caller sees it."""
        with_terms = self.settings.get("with_lse_terms", False)
        with_lse = with_terms or "lse" in self.requested
        follows_q = self.settings.get("follows_q", False)
        form = lse_dtype, "heads_first" in self.settings, with_terms, follows_q
        out, lse = self.framework.empty_out_and_lse(q, values, with_lse, form)
        return {"out": out, "lse": lse}

    def forward(self, inputs: Arrays) -> Arrays:
        results = self.empty_results(inputs)
        self.invoke(self.function, inputs, results)
        return results

    def forward_and_keep(self, inputs: Arrays) -> Arrays:
        """The `forward` of an object that may also get a call of `backward`, with these results."""
        return self.forward(inputs)

    def backward(self, call: Backward) -> Arrays:
        """At least the wanted gradients, by input."""
        inputs, results, upstream, wanted = call
        gradients, arrays = {}, {**results}
        for name, array in inputs.items():
            if name in wanted or name in ("q", "k", "v"):
                gradients[name] = arrays[_d(name)] = self.framework.empty_like(array)
        for name, gradient in upstream.items():
            arrays[_d(name)] = gradient
        if "out" not in upstream:
            arrays["d_out"] = self.framework.zeros_like(results["out"])
        self.invoke(self.function + "_backward", inputs, arrays)
        return gradients

    def gradients(
        self, inputs: Arrays, results: Arrays, upstream: Arrays, wanted: Sequence[str]
    ) -> tuple[Array, ...]:
        """The backward for callers without autograd. An absent input's gradient is None."""
        self.prepare(inputs, results.get("out", upstream["out"]))
        framework, present = self.framework, tuple([name for name in wanted if name in inputs])
        results = {name: framework.adopt(name, x) for name, x in results.items()}
        upstream = {
            name: framework.adopt("d_" + name, x)
            for name, x in upstream.items()
            if x is not None or name == "out"
        }
        found = framework.run_backward(self, Backward(inputs, results, upstream, present))
        return tuple([found.get(name) for name in wanted])

    def explain(self, inputs: Arrays) -> str:
        return str(self.invoke("explain_" + self.function, inputs, {}))

    def invoke(self, function: str, inputs: Arrays, others: Mapping[str, Any]) -> Any:
        """Calls a native function under these settings and this mask."""
        if self.mask is not None and not self._mask_words:
            self._mask_words = self.mask.words_on(self.framework, inputs["q"])
        arguments = {**self.settings, **inputs, **others}
        return self.framework.call(function, arguments, self._mask_words)

    def flat_mask(self, inputs: Arrays) -> tuple[list[int], list[Array]]:
        """What `Mask.from_flat` takes, on the device of the inputs. No mask has no codes."""
        codes, arrays = ([], []) if self.mask is None else self.mask.flat()
        return codes, [self.framework.place(x.name, x.value, inputs["q"]) for x in arrays]

    def empty_gradient(self, like: Array) -> Array:
        """Has the layout of the gradient that `backward` gives for this input."""
        return self.framework.empty_like(like)

    def refuse_gradients(self, wanted: Collection[str]) -> None:  # noqa: B027
        """Raises if `backward` could not give one of these."""

    def expect_backward(self) -> None:  # noqa: B027
        """Changes the call, so that the results hold all that `backward` can make use of."""

    def public(self, results: Arrays) -> Arrays:
        """The part of the results, or of their gradients, that the caller sees."""
        return results

    def returned(self, results: Arrays) -> Any:
        """What the public function returns: the requested results, in a tuple if several."""
        requested = self.requested
        return results[requested[0]] if len(requested) == 1 else itemgetter(*requested)(results)

    def differentiable(self, results: Arrays) -> Arrays:
        """Those of the results, or of their gradients, that `backward` takes."""
        return {
            name: array
            for name, array in results.items()
            if array is not None and name not in self.without_gradient
        }


def is_integer(value: object) -> bool:
    """A traced size counts. Dynamo takes it for an int, but cannot look for its attributes."""
    return isinstance(value, int) or hasattr(value, "__index__")


class Inference(Operation):
    """An operation with no derivative."""

    # The function that does the same with gradients.
    instead: ClassVar[str]

    def refuse_gradients(self, wanted: Collection[str]) -> None:
        for name in wanted:
            raise NotImplementedError(
                f"{name}: requires a gradient, but {self.function} has none; call it under "
                f"torch.no_grad() or on jax.lax.stop_gradient(...), or use {self.instead}"
            )
