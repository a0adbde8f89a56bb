"""The table of StableHLO's operations and of the custom calls that JAX writes.

A rule's keywords are the attributes that bear on its result. Regions come as `region0` and so on,
and `context.step.details` holds the results' types. A step's label is the operation's name.
"""

from outjax.loading.graphs import Rules

RULES = Rules()
ELEMENTWISE: set[str] = set()
