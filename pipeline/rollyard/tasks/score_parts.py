"""The parts that a stored score may have."""

from rollyard.tasks.env.multi.score_part import TeamPart
from rollyard.tasks.env.single.score_part import MetaPart
from rollyard.tasks.language.score_part import LanguagePart
from rollyard.tasks.logs.score_part import LogsPart

PARTS = LanguagePart, LogsPart, MetaPart, TeamPart
