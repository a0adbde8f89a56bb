"""The table of ONNX operators.

A rule's keywords are the operator's attributes. Where a later opset made an attribute an input,
one parameter serves as both. `context.step.details` is the opset. An operator without a rule
runs as the function that the standard defines it by, if there is one.
"""

from outjax.loading.graphs import Rules

RULES = Rules()
