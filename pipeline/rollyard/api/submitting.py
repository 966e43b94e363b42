"""`rollyard submit`: the checks that need no cluster, and then the job."""

import json
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rollyard.config.layers import command_line_layer, without_overrides
from rollyard.config.loading import resolve
from rollyard.config.places import default_storage, local_storage, split_file_reference
from rollyard.config.search import with_search
from rollyard.config.secrets import redact, scrub
from rollyard.core.errors import InputError
from rollyard.core.variables import RAY_NO_TELEMETRY, variables_set
from rollyard.storage.origin import ORIGIN_VARIABLE, git_state

if TYPE_CHECKING:
    from rollyard.cluster.jobs import Jobs


def submit(
    command: str, arguments: Sequence[str], options: Sequence[str], address: str | None
) -> tuple["Jobs", str]:
    """Returns the cluster's jobs, and the id of the new one."""
    storage, extra = local_storage(default_storage()), ""
    if command == "resume":
        if len(without_overrides(arguments)[0]) > 1:
            raise InputError("resume takes one run: rollyard submit resume [RUN] [KEY=VALUE ...]")
        if find_spec("peft"):  # the run may lie only on the cluster, and be a language model's
            extra = "language"
        words = [(argument, scrub(argument) != argument) for argument in arguments]
    elif not arguments:
        raise InputError(f"Name a file or an env: rollyard submit {command} EXPERIMENT")
    else:
        resolved = resolve(arguments[0], command_line_layer(arguments[1:]))
        experiment = (with_search(resolved) if command == "tune" else resolved).experiment
        storage, extra = local_storage(experiment.storage), "language" if experiment.model else ""
        words = [(_from_here(arguments[0]), False)]
        words += [(override, _holds_a_secret(override)) for override in arguments[1:]]

    with variables_set(RAY_NO_TELEMETRY):
        from rollyard.cluster.jobs import Jobs
        from rollyard.cluster.shipping import files_to_send, rollyards_requirements, to_install

    sent = files_to_send(Path.cwd(), storage)
    if command != "resume" and (file := _file_in(words[0][0])) and Path.cwd() / file not in sent:
        raise InputError(
            f"{file} would not be sent. Submit from a folder that holds it, and see that no "
            ".gitignore or .rayignore names it."
        )
    jobs = Jobs(address)
    if packages := to_install(jobs.installed(rollyards_requirements(extra)), extra):
        print(f"The cluster lacks {', '.join(packages)}; the job installs them.", file=sys.stderr)
    words = [(command, False), *words, *((option, False) for option in options)]
    variables = {ORIGIN_VARIABLE: json.dumps({"git": git_state()})}
    return jobs, jobs.submit(words, variables, packages, storage)


def _file_in(argument: str) -> Path | None:
    file, _ = split_file_reference(argument) or (Path(argument), "")
    return file if os.path.isfile(file.expanduser()) else None  # noqa: PTH113


def _from_here(argument: str) -> str:
    """The job's folder is a copy of this one, somewhere else."""
    if (file := _file_in(argument)) is None:
        return argument
    _, name = split_file_reference(argument) or (file, "")
    return f"{os.path.relpath(file.expanduser())}:{name}".removesuffix(":")


def _holds_a_secret(override: str) -> bool:
    values = command_line_layer([override]).values
    return bool(redact(values) != values)
