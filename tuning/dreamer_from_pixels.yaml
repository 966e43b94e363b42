# DreamerV3 finds the goal from what the agent sees, a picture of 56 x 56. The rest is the preset.
env: MiniGrid-Empty-Random-5x5-v0
wrappers: [minigrid.wrappers:RGBImgPartialObsWrapper, minigrid.wrappers:ImgObsWrapper]
algorithm: dreamerv3
