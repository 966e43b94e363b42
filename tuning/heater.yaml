# A heater whose physics are unknown, and whose element must stay cool. See docs/hardware.md.
env: ../envs/heater.py:Heater
steps: 3e5
params: {gamma: 0.97, epochs: 5}
policy: {frames: 8, hidden: [32, 32], log_std_init: -1}
objective:
  subject_to: {info.cost: "<= 10"}
randomize:
  gain: {uniform: [60, 120]}
  mass: {uniform: [15, 35]}
  loss: {uniform: [0.3, 0.7]}
  delay: {choice: [0, 1, 2, 3, 4]}
evaluation:
  baseline: ../envs/heater.py:CappedPI
  grid: {gain: [60, 90, 120, 140], delay: [0, 4, 7]}
