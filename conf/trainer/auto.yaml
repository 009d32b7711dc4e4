# The best device and precision available. The default.
# Other flags of Lightning's Trainer are added with a plus: +trainer.gradient_clip_val=1
accelerator: auto  # cuda, mps or cpu
devices: 1  # more than one trains with DDP
num_nodes: 1
precision: auto  # bf16 where it is native, fp16 on older CUDA cards, else fp32
