# A Ray cluster on AWS, for `ray up cluster.yaml` in a clone of Rollyard. See docs/cluster.md.
# First replace the two values marked REPLACE.
#
#   ray dashboard cluster.yaml           a tunnel for `rollyard submit`
#   ray attach cluster.yaml -p 5000      a tunnel to MLflow, at http://127.0.0.1:5000

cluster_name: rollyard
auth_mode: token
max_workers: 12
idle_timeout_minutes: 5

# Ray's security group lets in SSH, and otherwise only the cluster's own nodes.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the sweep's driver and MLflow, and no trial
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 22.04 or later, with NVIDIA's driver. docs/cluster.md says how to look one up.
      ImageId: &image ami-REPLACE
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  cpu-spot:
    min_workers: 0
    max_workers: 10
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/rollyard/pipeline: ./pipeline
  ~/rollyard/pyproject.toml: ./pyproject.toml
  ~/rollyard/constraints.txt: ./constraints.txt
  ~/rollyard/README.md: ./README.md

# constraints.txt pins every package to the version that the tests pass with.
setup_commands:
  - test -x ~/.local/bin/uv || curl -LsSf https://astral.sh/uv/0.9.0/install.sh | sh
  - test -d ~/venv || ~/.local/bin/uv venv --seed --python 3.11.13 ~/venv
  # The CUDA build of torch is several gigabytes, which only a node with a GPU needs.
  - >-
    cd ~/rollyard && ~/.local/bin/uv pip install --quiet --python ~/venv -c constraints.txt
    --torch-backend "$(nvidia-smi -L > /dev/null 2>&1 && echo auto || echo cpu)" ".[server,video]"
  - |
    cat > ~/rollyard/variables <<'END'
    export PATH=$HOME/venv/bin:$PATH
    export BUCKET=REPLACE-with-your-bucket
    export ROLLYARD_STORAGE=s3://$BUCKET/runs MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    END
  - grep -q rollyard/variables ~/.bashrc || echo 'source ~/rollyard/variables' >> ~/.bashrc

# Only the head talks to MLflow and to the bucket, so the workers need no credentials.
head_setup_commands:
  # A fresh machine updates itself first, and holds apt's locks meanwhile.
  - for try in $(seq 60); do sudo apt-get update -qq && break; sleep 10; done
  - sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 install -y -qq postgresql
  - psql -c '' mlflow || (sudo -u postgres createuser "$USER" && sudo -u postgres createdb -O "$USER" mlflow)
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    curl -sf http://127.0.0.1:5000/health || (setsid nohup mlflow server --host 127.0.0.1 --port 5000
    --backend-store-uri postgresql:///mlflow --artifacts-destination "s3://$BUCKET/artifacts"
    > ~/mlflow.log 2>&1 < /dev/null &)
  - >-
    ulimit -n 65536; ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
