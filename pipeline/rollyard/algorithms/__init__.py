"""The families of algorithms. Each is its params, its networks, its losses and a learner."""

# Where config/registry.py finds the built-in specs, in the order that messages list them.
SPEC_LISTS = (
    "rollyard.algorithms.on_policy.spec:SPECS",
    "rollyard.algorithms.off_policy.spec:SPECS",
    "rollyard.rllib.builtin.spec:SPECS",
    "rollyard.algorithms.offline.spec:SPECS",
    "rollyard.algorithms.tabular.spec:SPECS",
    "rollyard.algorithms.multi_agent.spec:SPECS",
    "rollyard.algorithms.planning.spec:SPECS",
    "rollyard.algorithms.imitation.spec:SPECS",
    "rollyard.algorithms.language.spec:SPECS",
)
