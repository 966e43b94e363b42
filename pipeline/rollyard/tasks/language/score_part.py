"""What a language model adds to a score.

An episode is then a held-out completion or example, the baseline is by default the starting model,
and there is no random policy.
"""

from dataclasses import dataclass

from rollyard.core.scores import Lines, Score, ScorePart, return_of
from rollyard.reports.wording import count_of, interval_text, number, range_text

# The label and the meaning of each figure of a `LanguageScore`, apart from the rewards.
_FIGURES = {
    "kl": ("KL", "nats a completion, to the baseline"),
    "length": ("Length", "tokens"),
    "unfinished": ("Cut", "share that reached params.max_new_tokens"),
    "diversity": ("Variety", "share of distinct token pairs"),
    "repetition": ("Repeats", "share of token pairs that a completion repeats"),
    "success": ("Success", "share of episodes whose last info has is_success"),
    "turns": ("Turns", "in an episode"),
    "calls": ("Calls", "of tools, in an episode"),
    "bad_calls": ("  bad", "unreadable, or with a wrong name or arguments"),
    "tool_errors": ("  failed", "in which the tool raised an error"),
    "tool_timeouts": ("  late", "which passed resources.step_timeout"),
    "turn_limit": ("Limit", "share of episodes that reached max_episode_steps"),
    "length_limit": ("Limit", "share of episodes that filled the context"),
    "env_timeouts": ("Limit", "share of episodes whose env passed resources.step_timeout"),
    "template_errors": ("Limit", "share of episodes with a message that the template refused"),
    "chosen_is_likelier": ("Likelier", "share of pairs whose chosen text is likelier per token"),
}
_SHOWN_IF_ANY = "Limit", "  failed", "  late"


@dataclass(frozen=True)
class LanguageScore:
    """What a language model's `Score` measures, and what its completions are like.

    `policy` and `start` hold the same figures for the exported model and for the baseline, which is
    the starting model unless `baseline` names another.
    docs/language-evaluation.md explains each.
    """

    measure: str
    prompts: int
    is_model_labelled: bool
    policy: dict[str, float]
    start: dict[str, float]
    warnings: list[str]
    baseline: str | None = None
    has_rows: bool = True  # otherwise `prompts` counts the held-out seeds of an env


@dataclass(frozen=True)
class LanguagePart(ScorePart):
    language: LanguageScore

    explains_cuts = True

    def metrics(self) -> dict[str, float | None]:
        start = {f"start/{name}": value for name, value in self.language.start.items()}
        return {**self.language.policy, **start}

    def warnings(self, score: Score) -> list[str]:
        return self.language.warnings

    def subject_and_baseline(self) -> tuple[str, str]:
        return "This model", "the baseline" if self.language.baseline else "the starting model"

    def reworded(self, score: Score, usual: Lines) -> Lines:
        language = self.language
        measure = language.measure + (", model-labelled" if language.is_model_labelled else "")
        held_out = count_of(
            language.prompts, f"held-out {'prompt' if language.has_rows else 'seed'}"
        )
        aside = f"{measure}; {interval_text(score.return_ci95)}, over {held_out}"
        lines = [("Score", f"{number(return_of(score))}  ({aside})")]
        if score.baseline_return_mean is not None and score.lead_over_baseline_ci95 is not None:
            whose = f"that of {language.baseline}" if language.baseline else "the starting model's"
            lead = f"{whose}; the lead is {range_text(score.lead_over_baseline_ci95)}"
            lines.append(("Baseline", f"{number(score.baseline_return_mean)}  ({lead})"))
        return lines

    def lines(self) -> Lines:
        start, lines = self.language.start, []
        for name, value in self.language.policy.items():
            label, meaning = _FIGURES.get(name, ("Reward", f"from {name.removeprefix('reward/')}"))
            if name == "unfinished" and "turns" in self.language.policy:
                meaning = "share that met a limit, or whose last turn reached params.max_new_tokens"
            if label in _SHOWN_IF_ANY and not (value or start.get(name)):
                continue
            before = f"; it was {number(start[name])}" if name in start else ""
            lines.append((label, f"{number(value)}  ({meaning}{before})"))
        return lines
