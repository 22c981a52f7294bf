"""Random calls of every op, which mix the options and sizes that the fixed cases take one at a time.

A family's `DRAWS` maps each op to a function from a `Draw` to the op's arguments.
"""

from support.families import tables

DRAWS = {op: draw for family in tables(__name__, "DRAWS") for op, draw in family.items()}
