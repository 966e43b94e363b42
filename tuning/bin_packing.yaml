env: ../envs/bin_packing.py:BinPacking
info_metrics: [bins]
steps: 5e5
evaluation:
  baseline: ../envs/bin_packing.py:sum_of_squares
