"""Graph in, kernel calls out: for the compile backend, and for the members of a stack.

Importing this package loads torch's symbolic shapes, which takes long, so it is done on first use.
"""

from marlx._graphs._calls import computes_nothing
from marlx._graphs._editor import Editor
from marlx._graphs._mlps import rewrite_mlps
from marlx._graphs._networks import rewrite_networks
from marlx._graphs._purity import NeedsLoop, make_pure
from marlx._graphs._sequences import rewrite_sequences
from marlx._graphs._team_graph import read_sizes_from_tensors, team_function

__all__ = [
    "Editor",
    "NeedsLoop",
    "computes_nothing",
    "make_pure",
    "read_sizes_from_tensors",
    "rewrite_mlps",
    "rewrite_networks",
    "rewrite_sequences",
    "team_function",
]
