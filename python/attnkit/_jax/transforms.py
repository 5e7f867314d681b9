"""An operation as a JAX program, under any transform."""

from collections import OrderedDict
from functools import partial

import jax
import numpy as np
from jax.interpreters import ad

from attnkit._frameworks import Arrays
from attnkit._jax import differentiation
from attnkit._jax.explicit_axes import sharded_like, with_rows_of
from attnkit._jax.passes import Role
from attnkit._jax.primitive import PRIMITIVE, bind
from attnkit._operation import Operation
from attnkit._transforms import recipe as recipes
from attnkit._transforms.recipe import Operands, Recipe

ad.primitive_jvps[PRIMITIVE] = differentiation.jvp
ad.primitive_transposes[PRIMITIVE] = differentiation.transpose


def split(operation: Operation, inputs: Arrays) -> tuple[Recipe, Operands]:
    for name, setting in operation.settings.items():
        if not isinstance(setting, int | float | str | np.generic | None):
            raise TypeError(f"{name}: expected a static number, got {type(setting).__name__}")
    return recipes.split(operation, inputs)


@partial(jax.jit, static_argnums=0)
def forward(recipe: Recipe, operands: Operands) -> Arrays:
    return _run(Role.FORWARD, recipe, operands)


@partial(jax.jit, static_argnums=0)
def backward(recipe: Recipe, operands: Operands, results: Arrays, upstream: Arrays) -> Arrays:
    operands = operands._replace(results=OrderedDict(results), upstream=OrderedDict(upstream))
    return _run(Role.EXPLICIT_BACKWARD, recipe, operands)


def _run(role: Role, recipe: Recipe, operands: Operands) -> Arrays:
    """New values of inputs, and gradients, are sharded as those inputs are, and rows as q's."""
    made = bind(role, recipe, operands)
    for name, like in recipe.made_like_inputs.items():
        made[name] = sharded_like(made[name], jax.typeof(operands.inputs[like]))
    for name, result in recipe.kind.RESULTS.items():
        if result.axes.per_token and name in recipe.requested and role == Role.FORWARD:
            made[name] = with_rows_of(made[name], jax.typeof(operands.flat()[0]))
    return made
