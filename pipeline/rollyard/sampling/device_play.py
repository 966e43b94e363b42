"""A rollout of a torch simulator whose tensors are on the policy's GPU.

No step waits for the card. The observations and the actions stay there for the update, and only
the rewards, the flags and the last observation come back, once for each rollout.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollyard.environment.batch.base import EnvBatch, as_run_error
from rollyard.environment.batch.vector import VectorBatch, final_observations_in
from rollyard.environment.loading.watchdog import calls_the_env
from rollyard.environment.report import look_up
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.structure import nest, pick
from rollyard.nn.network import InputTensors, Network, as_tensor, torch_dtype
from rollyard.sampling.rollout import Rollout


def lives_on(envs: EnvBatch, device: torch.device) -> bool:
    """Whether the env says that its tensors are on that GPU."""
    is_there = isinstance(envs, VectorBatch) and envs.device in (device.type, str(device))
    return is_there and device.type != "cpu"


class DevicePlay:
    """`inputs` holds what the policy is shown next, before and after a rollout."""

    def __init__(self, network: Network, envs: VectorBatch, inputs: Inputs) -> None:
        self._network, self._envs, self._inputs = network, envs, inputs
        self._device = device = network.weights.device
        self._offset, self._scale, self._low, self._high, self._whole = (
            as_tensor(part, device) for part in envs.decoder.scaling
        )
        self._info_keys = list(dict.fromkeys([*envs.cost_keys, *envs.info_keys]))

    def can_play(self) -> bool:
        """Once the env is reset. Masks, sets and discrete observations are read on the host."""
        envs = self._envs
        is_torch = envs.tensors is not None and envs.tensors.library == "torch"
        is_plain = not envs.mask_source and not any(each.one_hot for each in envs.encoder.fields)
        return is_torch and is_plain and not envs.encoder.sets and envs.mode.name == "SAME_STEP"

    @torch.no_grad()
    def play(self, rollout: Rollout, noise: np.ndarray) -> dict[str, Any]:
        """Fill in the rollout's numbers for each step. Returns the parts that stay on the card."""
        shown, finals, decisions, numbers = (
            [InputTensors.of(self._inputs, self._device)],
            [],
            [],
            [],
        )
        for step_noise in as_tensor(noise, self._device):
            embedding, memory = self._network.embed(shown[-1])
            distribution = self._network.distribution(embedding, shown[-1].masks)
            decisions.append(distribution.sample(step_noise))
            latest, last, ended, columns = self._step(decisions[-1])
            numbers.append(torch.stack([distribution.log_prob(decisions[-1]), *columns]))
            before = shown[-1]._replace(memory=memory)
            # Without a last observation, the one before it stands in.
            finals.append(self._pushed(before, last or self._newest(before)))
            shown.append(self._next(before, latest, ended))
        inputs, every_final = (
            InputTensors._make(map(torch.stack, zip(*each, strict=True)))
            for each in (shown, finals)
        )
        self._bring_back(rollout, torch.stack(numbers, dim=1), inputs)
        places = as_tensor(np.flatnonzero(rollout.truncated), self._device)
        final_inputs = InputTensors._make(part.flatten(0, 1) for part in every_final).at(places)
        parts = Inputs._make(inputs), Inputs._make(final_inputs), torch.stack(decisions)
        return dict(zip(("inputs", "final_inputs", "raw_actions"), parts, strict=True))

    @calls_the_env
    def _step(self, decisions: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor, list[Tensor]]:
        """The new frames, any last ones, who has ended, and the numbers of `_bring_back`."""
        envs = self._envs
        envs.steps_taken += 1
        try:
            observations, rewards, *flags, infos = envs.env.step(self._actions(decisions))
            terminated, truncated = (flag.reshape(envs.size).bool() for flag in flags)
            ended, last = terminated | truncated, final_observations_in(infos)
            columns = [rewards.reshape(envs.size), terminated, truncated & ~terminated]
            for key in self._info_keys:
                column = self._column(infos, key)
                if "final_info" in infos:
                    column = torch.where(ended, self._column(infos["final_info"], key), column)
                columns.append(column)
            frames = self._frames(observations), [] if last is None else self._frames(last)
        except BaseException as error:
            raise as_run_error(error, envs.steps_taken) from error
        return *frames, ended[:, None], [column.to(torch.float32, copy=True) for column in columns]

    def _actions(self, decisions: Tensor) -> Any:
        """`ActionDecoder.to_values`, and then `to_batched_action`."""
        values = (self._offset + self._scale * decisions).clamp(self._low, self._high)
        values, decoder = torch.where(self._whole, values.round(), values), self._envs.decoder
        fields = {
            path: values[:, place]
            .to(torch_dtype(leaf.dtype))
            .reshape(len(values), *leaf.shape or ())
            for path, leaf, place, _ in decoder.fields
        }
        return nest(decoder.space, fields)

    def _frames(self, observations: Any) -> list[Tensor]:
        """The features and the pixels, as copies, since a simulator reuses its tensors."""
        encoder, size, frames = self._envs.encoder, self._envs.size, []
        for fields, dtype in ((encoder.others, torch.float32), (encoder.images, torch.uint8)):
            parts = [pick(observations, each.path).reshape(size, -1).to(dtype) for each in fields]
            empty = torch.zeros((size, 0), dtype=dtype, device=self._device)
            frames.append(torch.cat([empty, *parts], dim=1))
        return frames

    def _column(self, infos: Any, key: str) -> Tensor:
        """Zero where a step's info has no number."""
        value, size = look_up(infos, key), self._envs.size
        if isinstance(value, Tensor) and value.numel() in (1, size):
            return value.reshape(-1).to(self._device).expand(size)
        number = value if isinstance(value, int | float) else 0.0
        return torch.full((size,), number, device=self._device)

    def _newest(self, inputs: InputTensors) -> list[Tensor]:
        frames = self._network.settings.frames
        return [part[:, part.shape[1] - part.shape[1] // frames :] for part in inputs[:2]]

    def _pushed(self, inputs: InputTensors, frames: list[Tensor]) -> InputTensors:
        features, pixels = (
            torch.cat([stack[:, frame.shape[1] :], frame], dim=1)
            for stack, frame in zip(inputs[:2], frames, strict=True)
        )
        return inputs._replace(features=features, pixels=pixels)

    def _next(self, inputs: InputTensors, frames: list[Tensor], starts: Tensor) -> InputTensors:
        """As `History.advance`."""
        features, pixels = (
            torch.where(starts, frame.repeat(1, self._network.settings.frames), stack)
            for stack, frame in zip(self._pushed(inputs, frames)[:2], frames, strict=True)
        )
        return InputTensors(features, pixels, inputs.masks, inputs.memory * ~starts, inputs.items)

    def _bring_back(self, rollout: Rollout, numbers: Tensor, inputs: InputTensors) -> None:
        envs, (log_probs, rewards, *others) = self._envs, numbers.numpy(force=True)
        rollout.log_probs[:], rollout.rewards[:] = log_probs, rewards
        rollout.terminated[:], rollout.truncated[:], *columns = others
        for index, (key, column) in enumerate(zip(self._info_keys, columns, strict=True)):
            if index < len(envs.cost_keys):
                rollout.info_values[..., index] = column
            if key in envs.info_keys:
                envs.report.count_column(key, column, rollout.terminated | rollout.truncated)
        self._inputs.put(slice(None), Inputs._make(part[-1].numpy(force=True) for part in inputs))
        if not (np.isfinite(rewards).all() and inputs.features.isfinite().all()):
            newest = inputs.features[1:, :, -envs.encoder.num_features :].numpy(force=True)
            for t, features in enumerate(newest):
                step = envs.steps_taken - len(newest) + t + 1
                envs.watch.require_finite(features, rewards[t], step)
