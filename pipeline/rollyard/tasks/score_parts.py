"""The parts that a stored score may have."""

from rollyard.tasks.language.score_part import LanguagePart
from rollyard.tasks.multi_agent.score_part import TeamPart
from rollyard.tasks.single_agent.score_part import MetaPart

PARTS = LanguagePart, MetaPart, TeamPart
