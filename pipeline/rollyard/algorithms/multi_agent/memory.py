"""The memory that training several agents takes, by the settings that decide it.

Each figure counts only arrays that are held at the same time, so it is a lower bound.
"""

from typing import TYPE_CHECKING

from rollyard.algorithms.multi_agent.params import JointParams, MADDPGParams, QMIXParams
from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.config.schema import Experiment
from rollyard.tasks.env.single.spec import network_memory, observation_bytes

if TYPE_CHECKING:
    from rollyard.environment.multi_agent.batch import GameBatch
    from rollyard.tasks.env.multi.roster import Roster

HYPERNETWORK_WIDTH = 64
_FLOAT = 4
# A decision's reward, flags, returns, advantage and places, as a rollout and an update hold them.
_BESIDE_A_DECISION = 64
_ROLLOUT, _NETWORKS = "params.num_envs and params.rollout_steps", "policy.hidden"


def memory_needs(experiment: Experiment, envs: "GameBatch", roster: "Roster") -> dict[str, int]:
    params, policy = dict(experiment.params), experiment.policy
    groups, agents = envs.groups[: len(roster.policies)], len(roster.trained)
    # Of one env step.
    shown = policy.frames * sum(g.num_agents * observation_bytes(g) for g in groups)
    decided = sum(g.num_agents * (g.decoder.num_options + _FLOAT * g.decoder.size) for g in groups)
    state, steps = envs.states[0].nbytes, params["num_envs"] * params["rollout_steps"]
    steps, stored = (min(each, experiment.steps) for each in (steps, params.get("buffer_size", 0)))
    needs = {
        # The record of the steps and the rollouts that are made from it.
        _ROLLOUT: steps * (2 * (shown + decided + state) + agents * _BESIDE_A_DECISION),
        _NETWORKS: sum(sum(network_memory(experiment, g, 2).values()) for g in groups),
    }
    # A weight, its gradient and Adam's two moments, unless those are on a GPU.
    copies, first_layer = 1 if experiment.resources.gpus else 4, (*policy.hidden, 1)[0]
    if isinstance(experiment.params, PPOParams):
        needs[_ROLLOUT] += steps * agents * 8 * params["epochs"]  # the order of each epoch
        needs[_NETWORKS] += len(groups) * copies * state * first_layer
    elif isinstance(experiment.params, JointParams):
        row = shown + decided + state + 2 * _FLOAT * agents  # with who acts, and each one's reward
        needs["params.buffer_size"] = stored * row
        activations = _FLOAT * agents * sum(policy.hidden)
        needs["params.minibatch_size"] = params["minibatch_size"] * 2 * (row + activations)
        if isinstance(experiment.params, QMIXParams):
            mixer = _FLOAT * agents * params["mixer_size"]
            needs[_NETWORKS] += copies * HYPERNETWORK_WIDTH * (state + mixer)
        elif isinstance(experiment.params, MADDPGParams):
            needs[_NETWORKS] += copies * state * first_layer
    else:
        needs["params.buffer_size"] = stored * sum(map(observation_bytes, groups))
    return needs
