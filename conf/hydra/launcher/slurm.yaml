# One SLURM job for each run, requeued if it is preempted or times out.
defaults: [submitit_slurm, _self_]
name: cois
nodes: ${trainer.num_nodes}
tasks_per_node: 1  # a run starts its own process for each device
gpus_per_node: ${trainer.devices}
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 10
