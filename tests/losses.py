"""torchrl's losses on small teams, each made from a function that builds its networks."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor, QMixer, QValueModule, TanhNormal

ROWS, AGENTS, FEATURES, ACTIONS = 10, 3, 5, 2


def module(net, inputs, output):
    return TensorDictModule(net, inputs, [output])


def gaussian_actor(mlp):
    net = nn.Sequential(mlp(FEATURES, 2 * ACTIONS), NormalParamExtractor())
    parameters = TensorDictModule(net, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )


def deterministic_actor(mlp):
    return module(mlp(FEATURES, ACTIONS, activate_last_layer=True), ["observation"], "action")


def critic(mlp):
    net = mlp(FEATURES + ACTIONS, 1, centralized=True)
    return module(net, ["observation", "action"], "state_action_value")


def ppo(mlp):
    value = module(mlp(FEATURES, 1, centralized=True), ["observation"], "state_value")
    loss = objectives.ClipPPOLoss(gaussian_actor(mlp), value, normalize_advantage=False)
    loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.9, lmbda=0.9)
    return loss


def sac(mlp):
    return objectives.SACLoss(gaussian_actor(mlp), critic(mlp), target_entropy=-2.0)


def discrete_sac(mlp):
    logits = module(mlp(FEATURES, ACTIONS), ["observation"], "logits")
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical
    )
    values = module(mlp(FEATURES, ACTIONS, centralized=True), ["observation"], "action_value")
    return objectives.DiscreteSACLoss(
        actor, values, action_space="categorical", num_actions=ACTIONS
    )


def td3(mlp):
    spec = Bounded(-1, 1, (AGENTS, ACTIONS))
    return objectives.TD3Loss(deterministic_actor(mlp), critic(mlp), action_spec=spec)


def ddpg(mlp):
    return objectives.DDPGLoss(deterministic_actor(mlp), critic(mlp), delay_actor=True)


def qmix(mlp):
    values = module(mlp(FEATURES, ACTIONS), ["observation"], ("agents", "action_value"))
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    choice = QValueModule("categorical", action_value_key=keys[1], out_keys=keys)
    mixer = QMixer((AGENTS, FEATURES), 4, AGENTS, "cpu")
    mixing = module(mixer, [keys[2], "observation"], "chosen_action_value")
    local = TensorDictSequential(values, choice)
    return objectives.QMixerLoss(local, mixing, action_space="categorical", delay_value=True)


def dqn(mlp):
    values = module(mlp(FEATURES, ACTIONS), ["observation"], "action_value")
    policy = TensorDictSequential(values, QValueModule("categorical"))
    return objectives.DQNLoss(policy, action_space="categorical", double_dqn=True)


def redq(mlp):
    options = {"num_qvalue_nets": 3, "target_entropy": -2.0}
    return objectives.REDQLoss(gaussian_actor(mlp), critic(mlp), **options)


def iql(mlp):
    value = module(mlp(FEATURES, 1), ["observation"], "state_value")
    return objectives.IQLLoss(gaussian_actor(mlp), critic(mlp), value)


def a2c(mlp):
    value = module(mlp(FEATURES, 1), ["observation"], "state_value")
    return objectives.A2CLoss(gaussian_actor(mlp), value)


def batch(make_loss, device):
    outcome = (ROWS, 1) if make_loss is qmix else (ROWS, AGENTS, 1)
    choices = torch.randint(ACTIONS, (ROWS, AGENTS))
    is_discrete = make_loss in (discrete_sac, dqn)
    done = torch.rand(outcome) < 0.2
    following = {"reward": torch.randn(outcome), "done": done, "terminated": done}
    data = {
        "observation": torch.randn(ROWS, AGENTS, FEATURES),
        "action": choices if is_discrete else torch.rand(ROWS, AGENTS, ACTIONS) - 0.5,
        "action_log_prob": -torch.rand(ROWS, AGENTS),
        "agents": {"action": choices},
        "next": {"observation": torch.randn(ROWS, AGENTS, FEATURES), **following},
    }
    return TensorDict(data, [ROWS]).to(device)


def tensors_of(loss):
    tensors = (*loss.named_parameters(), *loss.named_buffers())
    return {name.replace("_empty_net", "params"): t.detach().clone() for name, t in tensors}
