# For Ray's cluster launcher: `ray up configs/cluster/aws.yaml`, then `ray dashboard configs/cluster/aws.yaml` to reach
# the Jobs API through SSH. Change the image and the instance profile, which gives the nodes their access to S3.
cluster_name: captionry
max_workers: 4
idle_timeout_minutes: 5
provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: REGISTRY/captionry:0.1.0
  container_name: captionry
  run_options: [--ulimit nofile=65536:65536]
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}  # a lost node costs one checkpoint interval
      IamInstanceProfile: {Name: PROFILE}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
