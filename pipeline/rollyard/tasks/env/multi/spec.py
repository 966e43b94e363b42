"""What an algorithm for several agents declares, beyond any algorithm's spec."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollyard.config.spec import AlgorithmSpec
from rollyard.tasks.env.settings import SEVERAL_AGENTS
from rollyard.tasks.env.single.spec import ANY_ACTIONS

if TYPE_CHECKING:
    from rollyard.config.schema import Experiment
    from rollyard.environment.multi_agent.batch import GameBatch
    from rollyard.tasks.env.multi.roster import Roster


@dataclass(frozen=True, kw_only=True)
class GameAlgorithmSpec(AlgorithmSpec):
    """Where a method takes `envs`, that is a batch in the roster's groups that has taken a step.

    Attributes:
        actions: the kinds of action space that it takes.
        needs_state: whether it learns from the state of the whole game.
        needs_common_reward: whether it learns the value of the trained agents' mean reward.
        takes_turns: whether it takes an env whose agents act one after another.
        needs_duel: whether it takes only two rivals who move in turn.
    """

    actions: tuple[str, ...] = ANY_ACTIONS
    needs_state: bool = False
    needs_common_reward: bool = False
    takes_turns: bool = True
    needs_duel: bool = False

    task = SEVERAL_AGENTS

    def check_on(self, experiment: Experiment, envs: GameBatch, roster: Roster) -> None:
        """Raise an `InputError` if these settings cannot train on the env."""

    def memory_needs(
        self, experiment: Experiment, envs: GameBatch, roster: Roster
    ) -> dict[str, int]:
        """Lower bounds in bytes, by the settings that decide them."""
        return {}
