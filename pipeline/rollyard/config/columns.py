"""The `columns` of an experiment: what a table of logs calls each part of a decision."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollyard.config.fields import AnyCase, ConflictError, Section, Text

MAX_COLUMNS = 2000


def _as_text(value: Any) -> Any:
    """A column may be named after a year, which YAML reads as a number."""
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


ColumnName = Annotated[Text, BeforeValidator(_as_text)]
ColumnNames = Annotated[list[ColumnName], BeforeValidator(_as_list), Field(max_length=MAX_COLUMNS)]


class Columns(Section):
    """A part that is left out has the name that `rollyard record` gives it."""

    observation: ColumnNames = []
    action: ColumnNames = []
    reward: ColumnName | None = None
    probability: ColumnName | None = None
    episode: ColumnName | None = None
    step: ColumnName | None = None
    terminated: ColumnName | None = None
    # One column that lists the allowed actions, or a column of flags for each action.
    mask: ColumnName | dict[ColumnName, ColumnName] | None = None
    ends: Annotated[Literal["terminated", "truncated"], AnyCase] | None = None
    empty_reward: Annotated[Literal["refuse", "zero", "skip"], AnyCase] = "refuse"
    categorical: ColumnNames = []
    continuous: ColumnNames = []

    @property
    def names(self) -> list[str]:
        """Of the columns that it names."""
        masks = self.mask.values() if isinstance(self.mask, dict) else [self.mask]
        others = self.reward, self.probability, self.episode, self.step, self.terminated, *masks
        return [*self.observation, *self.action, *filter(None, others)]

    @model_validator(mode="after")
    def _has_one_use_for_each_column(self) -> Self:
        for key in ("action", "reward", "terminated", "probability"):
            if both := [name for name in self.observation if name in _as_list(getattr(self, key))]:
                raise ConflictError(
                    ["columns.observation", f"columns.{key}"],
                    f"{both[0]} is not known before the decision, so the policy cannot observe "
                    "it. Take it out of the first.",
                )
        if both := [name for name in self.categorical if name in self.continuous]:
            raise ConflictError(
                ["columns.categorical", "columns.continuous"], f"{both[0]} is in both. Keep one."
            )
        return self
