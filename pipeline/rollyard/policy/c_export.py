"""Writing a policy as a C header, once a compiler has shown that it acts the same."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollyard.core.errors import InputError, RunError
from rollyard.core.scratch import Scratch
from rollyard.policy.c_header import action_places, header_of
from rollyard.policy.player import Player, decided
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.typical_inputs import typical_inputs

_EPISODES, _STEPS, _TOLERANCE = 4, 12, 1e-4
# It reads each step's observation and mask, and writes the scores and the action.
_PLAYER = """
#include <stdio.h>
#include "policy.h"
static {name}_state state;
static float given[{NAME}_OBSERVATIONS + {options}], action[{NAME}_ACTIONS];
int main(void) {{
    for (int step = 0; fread(given, sizeof given, 1, stdin); step++) {{
        if (step % {steps} == 0) {name}_reset(&state);
        if ({name}_act(&state, given, {mask}action)) return 1;
        fwrite(state.scores, sizeof state.scores, 1, stdout);
        fwrite(action, sizeof action, 1, stdout);
    }}
    return 0;
}}
"""


class WrittenHeader(NamedTuple):
    file: str
    flash_bytes: int
    ram_bytes: int
    is_checked: bool  # false where there is no compiler


def export_c(policy: SingleAgentPolicy, file: Path, warnings: Sequence[str] = ()) -> WrittenHeader:
    if file.suffix not in (".h", ".hpp") or not re.fullmatch(r"[A-Za-z]\w*", file.stem, re.ASCII):
        raise InputError(
            f"--c: the file's name is the prefix of the C functions, and {file.name} cannot be "
            "one. Use letters, digits and underscores, as in policy.h."
        )
    header = header_of(policy, file.stem, warnings)
    if policy.sampled:
        raise InputError(
            "export: this policy samples its actions, and C takes the most likely ones. Add "
            "--greedy, after `rollyard evaluate --greedy` has shown what that scores."
        )
    if compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        _compare(policy, file.stem, header.text, compiler)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(header.text)
    except OSError as error:
        raise InputError(f"export: cannot write {file}: {error.strerror}.") from None
    return WrittenHeader(str(file.resolve()), header.flash, header.ram, compiler is not None)


def _compare(policy: SingleAgentPolicy, name: str, text: str, compiler: str) -> None:
    """Scores within rounding, and actions as the scores imply: a near tie then cannot mislead."""
    decoder, rng = policy._decoder, np.random.default_rng(0)
    fields, inputs = typical_inputs(policy, rng, _EPISODES * _STEPS)
    inputs.masks[:, decoder.option_starts[:-1]] |= ~_has_options(policy, inputs.masks)
    columns = [array.reshape(len(array), -1) for array in fields.values()]
    options = decoder.num_options if policy.masked else 0
    mask = f"given + {name.upper()}_OBSERVATIONS, " if options else ""
    source = _PLAYER.format(name=name, NAME=name.upper(), options=options, mask=mask, steps=_STEPS)
    given = np.hstack([*columns, inputs.masks[:, :options]]).astype(np.float32)
    written = np.frombuffer(_run(compiler, text, source, given.tobytes()), np.float32)
    scores, actions = np.split(written.reshape(len(given), -1), [decoder.num_outputs], axis=1)

    latest, expected = policy._encoder.blank(1, decoder.num_options), []
    player = Player(policy._network, decoder, latest)
    for row in range(len(given)):
        latest.put(0, inputs.at(row))
        expected.append(player.outputs(is_first_step=row % _STEPS == 0)[0][0].copy())
    values = decoder.to_values(decided(decoder, policy._network.head, scores, inputs.masks))
    # In float32, a whole amount halfway between two numbers may be rounded the other way.
    may_round = decoder.scaling.whole & (np.arange(decoder.size) >= len(decoder.choices))
    for what, got, wanted, margin in (
        ("scores", scores, expected, _TOLERANCE * np.abs(expected).max(initial=1)),
        ("actions", actions[:, action_places(policy)], values, _TOLERANCE * decoder.scaling.scale),
    ):
        slack = may_round if what == "actions" else 0
        if not np.allclose(got, wanted, rtol=1e-6, atol=margin + slack):
            raise RunError(
                f"export: in C, the {what} differ from the policy's, so nothing was written. C "
                "computes in float32, which holds whole numbers only up to 16 million."
            )


def _has_options(policy: SingleAgentPolicy, masks: np.ndarray) -> np.ndarray:
    """[rows, choices]."""
    starts = policy._decoder.option_starts[:-1]
    return np.logical_or.reduceat(masks, starts, axis=1) if len(starts) else masks


def _run(compiler: str, header: str, source: str, given: bytes) -> bytes:
    with Scratch() as folder:
        (folder / "policy.h").write_text(header)
        (folder / "main.c").write_text(source)
        build = [compiler, "-std=c99", "main.c", "-o", "main", "-lm"]
        try:
            subprocess.run(build, cwd=folder, capture_output=True, check=True)
            played = subprocess.run([folder / "main"], input=given, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", b"").decode(errors="replace")
            raise RunError(
                f"export: the header could not be tried, so nothing was written: {error}\n"
                f"{said:.2000}"
            ) from None
    return played.stdout
