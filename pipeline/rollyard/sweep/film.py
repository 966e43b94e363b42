"""A film of a sweep's exported policy, for its report."""

import tempfile
from pathlib import Path

import ray

from rollyard.environment.source import EnvSource
from rollyard.errors import RollyardError
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.policy.policy import read_policy
from rollyard.policy.video import record_video
from rollyard.tracking.checkpoints import packed, unpack
from rollyard.tracking.run_folder import RunFolder

_FILM_SECONDS = 180
# MLflow shows a page of up to 50 MiB, and the report holds the film as text.
_LARGEST_FILM = 20 * 2**20


def film_of(sweep: RunFolder, experiment: Experiment) -> bytes | str:
    """MP4, or why there is none. In a worker, since a renderer may crash or hang."""
    policy = packed(sweep.policy_dir)
    task = ray.remote(num_cpus=1, max_retries=0)(_film_here).remote(policy, experiment)
    try:
        film: bytes | str = ray.get(task, timeout=_FILM_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(task, force=True)
        film = "The video was skipped: the env crashed or took too long while rendering."
    return film


def _film_here(policy: bytes, experiment: Experiment) -> bytes | str:
    source = EnvSource.of(experiment).for_evaluation(experiment)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "episode.mp4")
        unpack(policy, policy_dir := Path(scratch, "policy"))
        try:
            record_video(read_policy(policy_dir), source, file, experiment.seed)
        except RollyardError as error:
            reason = scrub(str(error), secrets_in(experiment.model_dump())).splitlines()[0]
            return f"The video was skipped: {reason.removeprefix('video: ')}"
        if file.stat().st_size > _LARGEST_FILM:
            return "The video was skipped: it would make this page too large."
        return file.read_bytes()
