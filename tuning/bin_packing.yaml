env: ../envs/bin_packing.py:BinPacking
info_metrics: [bins]
steps: 5e5
params: {num_envs: 32, minibatch_size: 512, epochs: 6, entropy_coef: 0.01}
evaluation:
  baseline: ../envs/bin_packing.py:sum_of_squares
