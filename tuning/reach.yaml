env: ../envs/reach.py:Reach
algorithm: sac
steps: 2e4
params: {her: true, gamma: 0.95}
objective: {maximize: info.is_success}  # so that the score is the share of goals reached
