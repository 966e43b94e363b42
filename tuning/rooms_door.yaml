# One of the options of rooms.yaml: walking to the door of a single room.
env: ../envs/rooms.py:Rooms
env_config: {rooms: 1, locked: 0, alarm: false}
steps: 5e4
params: {gamma: 0.9, rollout_steps: 64, normalize_observations: false, lr: 3e-3}
evaluation: {every: 5e4}
