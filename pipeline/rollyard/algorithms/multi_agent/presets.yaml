# Settings for known environments, by algorithm and a regular expression for the name.
ppo: {}
