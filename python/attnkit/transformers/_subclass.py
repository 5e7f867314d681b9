"""Switches one layer by making it an instance of a subclass, and leaves its class as it is."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

# Gives the subclass for a class of transformers, and the same one each time.
Maker = Callable[[Any], type[nn.Module]]


def stock_class(kind: type) -> Any:
    return kind.__dict__.get("_attnkit_stock", kind)


def subclass(stock: type[nn.Module], maker: Maker, **methods: Any) -> type[nn.Module]:
    """A pickle of an instance names `maker`, which calls this."""

    def __reduce_ex__(self: nn.Module, _: int) -> Any:
        return _new_layer, (maker, stock), self.__getstate__()

    members = methods | {"__reduce_ex__": __reduce_ex__, "_attnkit_stock": stock}
    # `train()` may kernelize a model again, which would put a forward from the hub over this one.
    members["kernel_condition"] = staticmethod(lambda _: False)
    # transformers chooses the layers to keep on one device, or to wrap, by their class's name.
    return type(stock.__name__, (stock,), members | {"__module__": __name__})


def _new_layer(maker: Maker, stock: Any) -> nn.Module:
    return object.__new__(maker(stock))


def _forward_slot(layer: nn.Module) -> str:
    """accelerate's hooks take the layer's `forward`, and keep the method under another name."""
    return "_old_forward" if "_old_forward" in layer.__dict__ else "forward"


def has_foreign_forward(layer: nn.Module) -> bool:
    own = layer.__dict__.get(_forward_slot(layer))
    return own is not None and getattr(own, "__func__", None) is not type(layer).forward


def switch(layer: nn.Module, maker: Maker) -> None:
    layer.__class__ = maker(stock_class(type(layer)))
    if _forward_slot(layer) in vars(layer):
        setattr(layer, _forward_slot(layer), MethodType(type(layer).forward, layer))
