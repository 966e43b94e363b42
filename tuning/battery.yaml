# Battery trading on the prices of 2024, with 2025 held out. See docs/daily-work.md.
env: ../envs/battery.py:Battery
steps: 4e4
params: {entropy_coef: 0.01}
info_metrics: [price, charge]
objective:
  maximize: info.profit
evaluation:
  baseline: ../envs/battery.py:buy_low_sell_high
  scenarios:
    next_year: {start: 2025-01-01, end: 2026-01-01}
