# Settings for known environments, by algorithm and a regular expression for the id. They go between
# the defaults and the experiment file; `preset: none` leaves them out. The sweeps that chose
# CartPole's and Swimmer's are in tuning/presets.
ppo:
  CartPole-v1:
    steps: 1e5
    params: {rollout_steps: 64, minibatch_size: 128, epochs: 4}
    policy: {activation: tanh}  # with these params, a ReLU sometimes loses what it has learned
  (Acrobot-v1|MountainCar-v0):
    evaluation: {periodic_episodes: 100}  # a rare long episode decides the mean
  Pendulum-v1: {steps: 1e5}
  MountainCarContinuous-v0: {steps: 2e5}
  Swimmer-v5:
    params: {num_envs: 8, rollout_steps: 512, epochs: 10, lr: 6e-4, gamma: 0.9999, gae_lambda: 0.98, action_noise: white}
    policy: {activation: tanh, log_std_init: 0}
  Blackjack-v1:
    steps: 2e5
    params: {epochs: 4}
    evaluation: {episodes: 10_000, periodic_episodes: 1000}  # one hand says little
  (minigrid:)?MiniGrid-(Empty|DoorKey)-5x5(-v0)?: {steps: 2e5}
  # Each has one thing to pick up, so the mission that names it says nothing more.
  (minigrid:)?MiniGrid-(KeyCorridor|UnlockPickup|BlockedUnlock).*:
    steps: 5e5
    wrappers: [{FilterObservation: {filter_keys: [image, direction]}}]
    params: {epochs: 4, entropy_coef: 0.01, exploration: count}
    policy: {activation: tanh}
  (minigrid:)?MiniGrid-(DoorKey|MultiRoom|ObstructedMaze|Unlock).*:
    steps: 5e5
    params: {epochs: 4, entropy_coef: 0.01, exploration: count}
    policy: {activation: tanh}
  MinAtar/.*:
    steps: 1e7
    max_episode_steps: 10_000  # a good player could go on for ever
    params: {num_envs: 32, minibatch_size: 512, epochs: 4, lr: 2e-3, entropy_coef: 0.01, normalize_observations: false}
    policy: {hidden: [128, 64], activation: relu}
  Crafter(No)?Reward-v1:
    steps: 1e6
    params: {num_envs: 8, minibatch_size: 128, epochs: 4, lr: 5e-4, gamma: 0.95, gae_lambda: 0.65, entropy_coef: 0.01}
    policy: &small_cnn {hidden: [], convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 1]]}
    evaluation: {episodes: 50, actions: sampled}
  envpool:[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0:  # Procgen
    steps: 2.5e7
    params: {num_envs: 32, rollout_steps: 64, epochs: 3, lr: 5e-4, entropy_coef: 0.01}
    policy: *small_cnn
    evaluation: {actions: sampled}
  NetHack\w*-v0:
    steps: 1e6
    env_config: {view: 5}
    params: {num_envs: 32, rollout_steps: 64, epochs: 2, lr: 5e-4, gamma: 0.95, gae_lambda: 0.8, entropy_coef: 0.01, clip_rewards: 20}
    policy: {hidden: [128, 64], activation: relu}
    evaluation: {episodes: 50, periodic_episodes: 5, actions: sampled}
  dm_control/.*:
    steps: 1e6
    params: {num_envs: 8, rollout_steps: 256, minibatch_size: 128, epochs: 10, lr: 6e-4, action_noise: white}
    policy: {activation: tanh, log_std_init: -0.5}
    evaluation: {episodes: 20, periodic_episodes: 4}
  # A smaller network and larger steps than for other games, so that it learns on two cores.
  (ale_py:)?(ALE/Pong(-v5)?|PongNoFrameskip-v0): &pong
    steps: 2e6
    env_config: {frameskip: 1}
    wrappers: [AtariPreprocessing]
    params:
      epochs: 4
      lr: 8e-4
      entropy_coef: 0.01
      clip_rewards: 1
      normalize_rewards: false
      level_critic: false
    policy: {frames: 4, hidden: [], convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 2]]}
    evaluation: {episodes: 20, periodic_episodes: 4, max_steps: 27_000}
  (ale_py:)?PongNoFrameskip-v4:  # without sticky actions it is learned sooner
    <<: *pong
    steps: 1e6
  # The network and settings of Schulman et al. (2017), on the preprocessing of Mnih et al. (2015).
  (ale_py:)?(ALE/\w+(-v5)?|\w+NoFrameskip-v[04]):
    steps: 1e7
    env_config: {frameskip: 1}  # the wrapper skips frames, to take the brighter of the last two
    wrappers: [AtariPreprocessing]
    params:
      num_envs: 8
      epochs: 4
      lr: 2.5e-4
      clip: 0.1
      entropy_coef: 0.01
      clip_rewards: 1
      normalize_rewards: false
      level_critic: false
    policy: {frames: 4, hidden: []}
    evaluation: {episodes: 10, periodic_episodes: 4, max_steps: 27_000}
trpo:
  CartPole-v1: {steps: 1e5}
  Hopper-v5:
    steps: 1e6
    params: {num_envs: 8, rollout_steps: 256, gamma: 0.995, gae_lambda: 0.97, cg_iterations: 10}
    policy: {log_std_init: -0.5}
