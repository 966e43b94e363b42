# rollyard train tuning/rooms_door.yaml
# rollyard train tuning/rooms.yaml options.to_door=THAT_RUN
env: ../envs/rooms.py:Rooms
options:
  to_key: ../envs/rooms.py:to_key
  wait: ../envs/rooms.py:wait
option_steps: 6
steps: 1e5
