"""The keys under which the recipes find a team's data, and its shapes."""

# From the environment.
OBSERVATION = ("agents", "observation")  # [*batch, agents, features] or [*batch, agents, C, H, W]
ACTION = ("agents", "action")  # [*batch, agents, actions], or int64 [*batch, agents]
REWARD = ("agents", "reward")  # [*batch, agents, 1]
ACTION_MASK = ("agents", "action_mask")  # optional; bool [*batch, agents, actions]
ALIVE = ("agents", "alive")  # optional; bool [*batch, agents, 1]
INFO = ("agents", "info")  # optional; a tensordict of figures [*batch, agents, 1], for the metrics
# Optional; bool [*batch, agents, 1]. True once, with the last observation of an agent whose own
# time limit ends its episode while others play on.
TIMED_OUT = ("agents", "timed_out")

# Added by MASAC for a recurrent policy.
HISTORY = ("agents", "history")  # [*batch, agents, steps x features]

# Added to a collected batch, under "next".
DONE = ("agents", "done")  # [*batch, agents, 1]
TERMINATED = ("agents", "terminated")
TEAM_REWARD = "team_reward"  # [*batch, 1]

# From the networks.
VALUE = ("agents", "value")  # [*batch, agents, 1]
UNBOUNDED_ACTION = ("agents", "unbounded_action")  # [*batch, agents, actions], before a tanh
ACTION_VALUE = ("agents", "action_value")  # [*batch, agents, actions]
TEAM_VALUE = "team_value"  # [*batch, 1]
