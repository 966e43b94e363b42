"""The policies of earlier runs that an experiment builds on: a recovered reward, or an option."""

from rollyard.config.places import is_address, local_path
from rollyard.core.errors import InputError, errors_about
from rollyard.policy.loading import read_policy
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.storage.finding import policy_folder_in


def policy_of_run(run: str, key: str) -> SingleAgentPolicy:
    """`run` is the value of the setting `key`."""
    if is_address(run) or run.startswith(("runs:/", "models:/")):
        raise InputError(
            f"{key}: {run} is an address. Fetch it with load_policy(ADDRESS).save(FOLDER), "
            "and name that folder."
        )
    with errors_about(key):
        return require_single_agent(read_policy(policy_folder_in(local_path(run))), "This")


def policy_with_reward(run: str) -> SingleAgentPolicy:
    if (policy := policy_of_run(run, "reward_from"))._reward is None:
        raise InputError(
            f"reward_from: that run of {policy.algorithm} has no reward. Name a run of airl."
        )
    return policy
