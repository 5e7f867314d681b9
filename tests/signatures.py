"""Signatures in a form that compares with another library's."""

import inspect


def signature_text(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)
