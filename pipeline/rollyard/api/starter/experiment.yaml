env: thermostat.py:Thermostat
env_config: {outside: 5}
steps: 1e5
params: {gamma: 0.9}
info_metrics: [room, energy]       # logged in training, and plotted in the report
evaluation:
  baseline: thermostat.py:heat_when_cold
  scenarios:                       # scored at the end, and never used to choose
    cold: {outside: 0}
