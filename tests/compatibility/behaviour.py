"""What a stored run does, as plain values: recorded by its release, and compared by later ones."""

from pathlib import Path

import numpy as np

import rollyard

PROMPTS = ["the film was", "my book is", "our trip was"]


def run_named(name):
    (run,) = Path("runs", name).resolve().iterdir()
    return run


def behaviour_of(run, **flag):
    policy = rollyard.load_policy(run, **flag)
    found = {"actions": actions_of(policy), "score": rollyard.evaluate(run, **flag).return_mean}
    if policy.algorithm == "airl":
        found["rewards"] = [float(policy.reward(wanted, 0)) for wanted in range(4)]
    return found


def actions_of(policy):
    if policy.kind == "language":
        return policy.generate(PROMPTS, sample=False)
    if isinstance(policy, rollyard.Team):
        return {agent: actions_of(policy.for_agent(agent)) for agent in policy.agents}
    policy.observation_space.seed(0)
    policy.reset(seed=0)
    observations = [policy.observation_space.sample() for _ in range(6)]
    return [np.asarray(policy.act(each)).tolist() for each in observations]
