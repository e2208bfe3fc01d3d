"""What all modules with a weight set per agent share: marlx.nn, stacks and the drop-ins."""

from marlx._modules._arguments import (
    MAX_DEPTH,
    check_agent_axis,
    check_shape,
    integer,
    is_list,
    positive_integer,
    sets_per_agent,
    sizes_per_agent,
)
from marlx._modules._named import dotted, named_tensors, owner, tensor_attributes
from marlx._modules._plan_cache import PlanCache, Sources, sources_of, tensor_tables
from marlx._modules._stages import (
    TORCH_FORWARDS,
    has_hooks,
    is_elementwise,
    network_of,
    segments_of,
    torch_class,
)
from marlx._modules._team import SharedOrOwn, TeamModule
from marlx._modules._visit import reset_if_able, store, visit_members

__all__ = [
    "MAX_DEPTH",
    "TORCH_FORWARDS",
    "PlanCache",
    "SharedOrOwn",
    "Sources",
    "TeamModule",
    "check_agent_axis",
    "check_shape",
    "dotted",
    "has_hooks",
    "integer",
    "is_elementwise",
    "is_list",
    "named_tensors",
    "network_of",
    "owner",
    "positive_integer",
    "reset_if_able",
    "segments_of",
    "sets_per_agent",
    "sizes_per_agent",
    "sources_of",
    "store",
    "tensor_attributes",
    "tensor_tables",
    "torch_class",
    "visit_members",
]
