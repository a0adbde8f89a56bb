"""Rules that keep every value, NaN included, and bring equal programs to one form."""

from outjax.passes.simplify import algebra, constants, control, indexing, movement, sinking

# These never undo what the legaliser does about dtypes and ranks.
LOCAL = constants.RULES + algebra.RULES + movement.RULES + indexing.RULES + control.RULES
CANONICAL = LOCAL + algebra.REASSOCIATING + sinking.RULES
